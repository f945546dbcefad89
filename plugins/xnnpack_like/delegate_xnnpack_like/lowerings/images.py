"""Channels-last images, and the geometry of a window over one. A 1-d signal is an image one pixel high."""

from collections.abc import Sequence

from delegate_sdk.ir import Decline, Value
from delegate_xnnpack_like.builder import Builder
from delegate_xnnpack_like.views import View

CHANNELS_LAST = (0, 2, 3, 1)
_MAX_STEP = 1 << 16


def geometry_problem(x: Value, *steps: Sequence[int]) -> Decline | None:
    if x.type.rank not in (3, 4):
        return Decline(f"it has {x.type.rank - 2} spatial axes; the kernels take one or two")
    if any(abs(step) > _MAX_STEP for group in steps for step in group):
        return Decline(f"a window, stride, dilation or padding is above {_MAX_STEP}")
    return None


def two(values: Sequence[int], missing: int = 1) -> tuple[int, int]:
    return (missing, values[0]) if len(values) == 1 else (values[0], values[1])


def image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:2], *two(shape[2:]))


def image(b: Builder, view: View) -> View:
    return b.dense(b.reshape(view, image_shape(view.shape)), CHANNELS_LAST)


def geometry(
    x: View, out: View, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int], before: Sequence[int]
) -> dict[str, int]:
    pairs = {
        ("in_height", "in_width"): x.shape[2:],
        ("out_height", "out_width"): out.shape[2:],
        ("window_height", "window_width"): two(window),
        ("stride_y", "stride_x"): two(stride),
        ("dilation_y", "dilation_x"): two(dilation),
        ("top", "left"): two(before, 0),
    }
    return {name: value for names, values in pairs.items() for name, value in zip(names, values, strict=True)}
