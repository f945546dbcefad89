"""What a backend is written with: the hook marker, and the types of the hooks' answers."""

from delegate_sdk.flat import Schema
from delegate_sdk.hooks.answers import Backend, Claim, Limits, Payload, Qdq, QuantizationNeeds, Region, Tolerance
from delegate_sdk.hooks.executable import Executable, Run, Span, in_place_updates
from delegate_sdk.hooks.locks import Lock
from delegate_sdk.hooks.specs import hookimpl
from delegate_sdk.ir import Decline

__all__ = [
    "Backend",
    "Claim",
    "Decline",
    "Executable",
    "Limits",
    "Lock",
    "Payload",
    "Qdq",
    "QuantizationNeeds",
    "Region",
    "Run",
    "Schema",
    "Span",
    "Tolerance",
    "hookimpl",
    "in_place_updates",
]
