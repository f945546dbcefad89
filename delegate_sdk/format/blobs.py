"""A payload's blobs as `delegate_load` gets them, whether or not they have been through a file."""

import dataclasses

import numpy as np

from delegate_sdk.format.container import ALIGNMENT
from delegate_sdk.hooks.answers import Payload
from delegate_sdk.ir import Array
from delegate_sdk.ir.types import UINT8


def as_loaded(payload: Payload) -> Payload:
    """With each blob an aligned, read-only uint8 array. Those of a file are not copied."""
    if not payload.blobs:
        return payload
    return dataclasses.replace(payload, blobs={name: _loaded(blob) for name, blob in payload.blobs.items()})


def _loaded(blob: bytes | Array) -> Array:
    source = np.frombuffer(blob, UINT8) if isinstance(blob, bytes | bytearray) else np.ascontiguousarray(blob)
    data: Array = source.reshape(-1).view(UINT8)
    if _misalignment(data):
        room = np.empty(len(data) + ALIGNMENT, UINT8)
        moved = room[-_misalignment(room) % ALIGNMENT :][: len(data)]
        moved[...] = data
        data = moved
    data.flags.writeable = False
    return data


def _misalignment(array: Array) -> int:
    return int(array.__array_interface__["data"][0]) % ALIGNMENT
