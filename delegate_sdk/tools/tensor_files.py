"""Between .npy and .npz files and a method's flat inputs and outputs."""

import re
import typing
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from delegate_sdk.errors import FormatError, InputError
from delegate_sdk.format.replacing import replacing
from delegate_sdk.ir import Array, TensorType
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.types import FLOAT32, FLOAT64, INT32, INT64, is_float
from delegate_sdk.tools.files import split_name

Note = Callable[[str], None]
_POSITIONAL = re.compile(r"arr_(\d+)")
_MAGICS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


class Slot(NamedTuple):
    """One tensor that a method takes."""

    name: str  # as the model's forward has it, such as "batch.mask"
    alias: str  # as the graph has it, such as "batch_mask"
    type: TensorType


def read_inputs(arguments: Sequence[str], slots: Sequence[Slot], note: Note) -> list[Array]:
    """One array for each slot, of its dtype, from `[NAME=]FILE` arguments."""
    listing = "the model takes " + (", ".join(f"{slot.name}: {slot.type}" for slot in slots) or "no input")
    indices = {slot.alias: i for i, slot in enumerate(slots)} | {slot.name: i for i, slot in enumerate(slots)}
    entries = [entry for argument in arguments for entry in _entries(argument)]
    found: dict[int, tuple[str, Array]] = {}
    for name, path, array in sorted(entries, key=lambda entry: entry[0] not in indices):
        if name in indices:
            index = indices[name]
        elif name is not None and not _POSITIONAL.fullmatch(name):
            raise InputError(f"{path} gives an input called {name}, but {listing}; rename it")
        elif (index := next((i for i in range(len(slots)) if i not in found), -1)) < 0:
            raise InputError(f"{path} gives one tensor too many: {listing}")
        if index in found:
            raise InputError(f"the input {name} is given twice, by {found[index][0]} and {path}; give it once")
        found[index] = path, array
    if missing := [slot.name for index, slot in enumerate(slots) if index not in found]:
        raise InputError(f"no file gives {', '.join(missing)}: {listing}; give .npy files in that order, or an .npz")
    return [_cast(*found[index], slot, note) for index, slot in enumerate(slots)]


def _entries(argument: str) -> Iterator[tuple[str | None, str, Array]]:
    name, path = split_name(argument)
    arrays = _read(path)
    if name is not None and len(arrays) != 1:
        raise InputError(f"{path} holds {len(arrays)} tensors, so it cannot be the input {name}; drop `{name}=`")
    numbers = {key: int(match[1]) for key in arrays if key and (match := _POSITIONAL.fullmatch(key))}
    if name is None and sorted(numbers.values()) != list(range(len(numbers))):
        raise InputError(f"{path} holds {', '.join(numbers)}; number them from arr_0 without gaps, or name them")
    for key in sorted(arrays, key=lambda key: numbers.get(key or "", -1)):
        yield name or key, path, arrays[key]


def _read(path: str) -> dict[str | None, Array]:
    advice = "save plain arrays with numpy.save or numpy.savez"
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith(_MAGICS):
                raise FormatError(f"{path} is not an .npy or .npz file; {advice}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {None: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (FormatError, MemoryError):
        raise
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}; give an .npy or .npz file") from error
    except Exception as error:  # zipfile, zlib and numpy's header parser each have their own
        if "allow_pickle" in str(error):
            raise FormatError(f"{path} holds pickled objects, which could run code; {advice}") from None
        raise FormatError(f"{path} is damaged or cut off ({error}); save it again") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise FormatError(f"{path} is an archive of something other than arrays; {advice}")
    return arrays


def _cast(path: str, array: Array, slot: Slot, note: Note) -> Array:
    wanted = slot.type.dtype
    if wanted == BFLOAT16 and array.dtype == np.dtype("V2"):  # what numpy.save makes of bfloat16
        array = array.view(BFLOAT16)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype == wanted:
        return np.asarray(array, order="C")
    problem = f"the input {slot.name} must be {wanted}, and {path} holds {array.dtype}"
    if slot.type.quant and is_float(array.dtype):
        raise InputError(f"{problem}; quantize it first, with {slot.type.quant}")
    # Only what numpy picks unasked is cast: uint8 pixels given for floats more likely lack their scaling.
    unasked = (np.dtype(complex),) if wanted.kind == "c" else (FLOAT64, INT64, INT32)
    if array.dtype not in unasked and (array.dtype, wanted) != (FLOAT32, BFLOAT16):
        raise InputError(f"{problem}; convert it with astype")
    with np.errstate(all="ignore"):
        cast: Array = array.astype(wanted, order="C")
        lost = np.isfinite(cast) != np.isfinite(array) if is_float(wanted) or wanted.kind == "c" else cast != array
    if np.any(lost):
        raise InputError(f"{problem} with the value {array[lost].flat[0]}, which {wanted} cannot hold; fix the data")
    note(f"the input {slot.name} was cast from {array.dtype} to {wanted}")
    return cast


def read_samples(path: str, slots: Sequence[Slot], note: Note) -> list[list[Array]]:
    """The calls that one file holds: one; several along an extra first axis; or several of a fixed batch size."""
    arrays = read_inputs([path], slots, note)
    pairs = [(array, slot.type) for array, slot in zip(arrays, slots, strict=True)]
    if all(a.ndim == t.rank + 1 for a, t in pairs) and len({len(a) for a in arrays}) == 1:
        if not len(arrays[0]):
            raise InputError(f"{path} holds no samples: its first axis is empty; save a few typical inputs")
        return [[np.asarray(a[i]) for a in arrays] for i in range(len(arrays[0]))]
    if all(a.ndim == t.rank > 0 and isinstance(t.shape[0], int) and t.shape[0] > 0 for a, t in pairs):
        counts = {divmod(len(a), typing.cast(int, t.shape[0])) for a, t in pairs}
        if len(counts) == 1 and (count := counts.pop())[0] and not count[1]:
            return [list(sample) for sample in zip(*(np.split(a, count[0]) for a in arrays), strict=True)]
    return [arrays]


def check_suffix(path: str, count: int) -> None:
    if not path.lower().endswith((".npy", ".npz")):
        raise FormatError(f"cannot tell the format of {path}; end its name with .npy or .npz")
    if path.lower().endswith(".npy") and count != 1:
        raise FormatError(f"the model has {count} outputs, and {path} can hold one; write an .npz")


def write_outputs(path: str, arrays: Mapping[str, Array], note: Note) -> None:
    check_suffix(path, len(arrays))
    stored = dict(arrays)
    for name, array in arrays.items():
        if array.dtype == BFLOAT16:
            stored[name] = array.astype(FLOAT32)
            note(f"{name} is written as float32, which is exact, since .npy has no bfloat16")
    with replacing(path) as file:
        if path.lower().endswith(".npy"):
            np.save(file, next(iter(stored.values())), allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:  # numpy.savez would take an output called "file" for its own
            for name, array in stored.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
