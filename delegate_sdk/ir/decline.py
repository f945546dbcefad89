from delegate_sdk.records import Record


class Decline(Record):
    """Why a rule or a backend leaves something alone, in words that help its user. It is false in a test."""

    reason: str

    def __bool__(self) -> bool:
        return False
