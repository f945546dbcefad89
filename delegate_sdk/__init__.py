"""Put a PyTorch model on new hardware: lower it to backend delegates, save it, and run it without torch.

Backends are written with `delegate_sdk.hooks`, `delegate_sdk.ir`, `delegate_sdk.ops`, `delegate_sdk.passes` and
`delegate_sdk.toolkit`.
"""

import importlib

from delegate_sdk.api.lowering import lower
from delegate_sdk.api.quantization import quantize
from delegate_sdk.errors import DelegateError, FormatError, GraphError, InputError, PluginError, UnsupportedError
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import hookimpl
from delegate_sdk.quantization_report import QuantizationReport
from delegate_sdk.runtime.session import Session, load

__version__ = "0.2.0"
__all__ = [
    "DelegateError",
    "FormatError",
    "GraphError",
    "InputError",
    "LoadLimits",
    "PluginError",
    "Program",
    "QuantizationReport",
    "Session",
    "UnsupportedError",
    "hookimpl",
    "load",
    "lower",
    "quantize",
]


def __getattr__(name: str) -> object:
    """`delegate_sdk.text` is imported when it is first used, so that other programs start no later."""
    if name != "text":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.text")
