"""The functions that need torch. They import it when called, so that loading and running never do."""

from delegate_sdk.errors import DelegateError


def require_torch(purpose: str, *more: str, extra: str = "torch") -> None:
    import importlib.util

    for package in ("torch", *more):
        if importlib.util.find_spec(package) is None:
            raise DelegateError(
                f"{purpose} needs {package}, which is not installed; install the extra delegate-sdk[{extra}], "
                f"as in `pip install '.[{extra}]'` in a checkout"
            )
