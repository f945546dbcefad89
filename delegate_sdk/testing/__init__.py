"""The conformance kit: checks a backend against the reference runtime on generated cases. It needs no torch."""

from delegate_sdk.testing.conformance import assert_conforms, check, verify
from delegate_sdk.testing.verdict import Verdict

__all__ = ["Verdict", "assert_conforms", "check", "verify"]
