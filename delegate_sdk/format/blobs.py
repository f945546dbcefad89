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
    return dataclasses.replace(payload, blobs={name: loaded_blob(blob) for name, blob in payload.blobs.items()})


def loaded_blob(blob: bytes | Array) -> Array:
    source = np.frombuffer(blob, UINT8) if isinstance(blob, bytes | bytearray) else np.ascontiguousarray(blob)
    data: Array = source.reshape(-1).view(UINT8)
    if _misalignment(data):
        moved = aligned_bytes(len(data))
        moved[...] = data
        data = moved
    data.flags.writeable = False
    return data


def aligned_bytes(count: int) -> Array:
    room = np.empty(count + ALIGNMENT, UINT8)
    return room[-_misalignment(room) % ALIGNMENT :][:count]


def _misalignment(array: Array) -> int:
    return int(array.__array_interface__["data"][0]) % ALIGNMENT
