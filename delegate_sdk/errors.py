"""Every error that a user can cause."""


class DelegateError(Exception):
    """Base of all errors; the message names the cause and, where known, the way out."""


class GraphError(DelegateError):
    """A graph or one of its nodes is not well typed."""


class UnsupportedError(DelegateError):
    """A model cannot be lowered as asked."""


class PluginError(DelegateError):
    """A backend is missing, broken, or gave a wrong answer to a hook."""


class FormatError(DelegateError):
    """A file cannot be read or written."""


class InputError(DelegateError):
    """A call's arguments do not fit the model."""


class RefusedError(InputError):
    """From a step that has changed no state."""
