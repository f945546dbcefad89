from delegate_sdk.ir.frozen import Frozen


class Decline(Frozen):
    """Why a rule or a backend leaves something alone, in words that help its user. It is false in a test."""

    reason: str

    def __bool__(self) -> bool:
        return False
