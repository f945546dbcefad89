from delegate_sdk.ir import Array

def isas() -> tuple[str, ...]: ...
def quantize(isa: int, layout: int, element: int, x: Array, packed: Array, rows: int, columns: int, /) -> None: ...
def dequantize(isa: int, layout: int, element: int, packed: Array, x: Array, rows: int, columns: int, /) -> None: ...
def dlpack_capsule(
    owner: object,
    address: int,
    device_type: int,
    device: int,
    type_code: int,
    bits: int,
    shape: tuple[int, ...],
    versioned: bool,
    copied: bool,
    /,
) -> object: ...
