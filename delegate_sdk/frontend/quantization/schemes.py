"""The quantization schemes, and what the user's arguments and the backend's needs make of one."""

import dataclasses
import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

from delegate_sdk import ops
from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.frontend.quantization.included import checked_kinds
from delegate_sdk.hooks import QuantizationNeeds

FLOAT = "float"
BITS = {"int4": 4, "int8": 8}
# With no backend named, whatever the reference runtime runs.
ANY_BACKEND = QuantizationNeeds(activation_dtypes=("int8", "uint8", "int16"), float_kernels=True)


@dataclasses.dataclass(frozen=True)
class Scheme:
    activations: Literal["static", "dynamic", "grouped", "float"]  # grouped: the text schemes
    precision: str  # the dtype of static activations, where "" is the backend's favourite; else that of the weights
    layers: tuple[str, ...]  # core ops
    include: tuple[str, ...] = ()  # more kinds of layer
    name: str = ""
    per_channel: bool = True
    group_size: int = 32
    needs: QuantizationNeeds = ANY_BACKEND
    precisions: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by layer name
    integer_io: bool = False

    @property
    def has_floats(self) -> bool:
        """Whether a layer in float would run."""
        return self.activations != "static" or self.needs.float_kernels or self.needs.ops is None

    @property
    def ladder(self) -> list[str]:
        """The precisions above its own to which `min_snr` may raise a layer."""
        if self.activations != "static":
            return ["int8", FLOAT] if self.precision == "int4" else [FLOAT]
        wider = self.precision != "int16" and "int16" in self.needs.activation_dtypes
        if wider and self.integer_io:  # float layers would still have 8-bit inputs and outputs
            return ["int16"]
        # A backend with float kernels and no list of integer ops is a CPU or the like, where float is the faster.
        return ["int16"] * (wider and (self.needs.ops is not None or not self.needs.float_kernels)) + [
            FLOAT
        ] * self.has_floats


_WEIGHTED = ("linear", "conv", "conv_transpose")
SCHEMES = {
    "static": Scheme("static", "", _WEIGHTED),
    "static_uint8": Scheme("static", "uint8", _WEIGHTED),
    "static_int16": Scheme("static", "int16", _WEIGHTED),
    "dynamic": Scheme("dynamic", "int8", ("linear",)),
    "8da4w": Scheme("dynamic", "int4", ("linear",)),
    "weight_int8": Scheme("float", "int8", ("linear", "take")),
    "weight_int4": Scheme("float", "int4", ("linear", "take")),
    "text_int8": Scheme("grouped", "int8", ("linear", "take"), include=("experts",)),
    "text_int4": Scheme("grouped", "int4", ("linear", "take"), include=("experts",)),
}
# Listing one of these core ops includes a kind of layer in the static schemes.
_LISTED_KINDS = {
    "take": "embedding",
    "embedding_bag": "embedding_bag",
    **dict.fromkeys(("lstm", "gru", "rnn"), "recurrent"),
    "expert_linear": "experts",
}


def choose_scheme(
    name: str,
    needs: QuantizationNeeds,
    per_channel: bool | None,
    group_size: int,
    include: Sequence[str],
    precisions: Mapping[str, str] | None,
    integer_io: bool,
) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise DelegateError(f"there is no scheme {name!r}; the schemes are {', '.join(SCHEMES)}")
    scheme, include = SCHEMES[name], checked_kinds(include)
    if type(group_size) is not int or group_size < 1:
        raise DelegateError(f"group_size must be a positive integer, not {group_size!r}")
    in_groups = scheme.precision == "int4" or scheme.activations == "grouped"
    if in_groups and per_channel is False:
        raise DelegateError(
            f"the weights of {name} always have a scale for each group; use group_size, not per_channel"
        )
    if (per_channel or in_groups) and not needs.per_channel_weights:
        raise UnsupportedError(
            "the backend takes one scale for each weight; use static, dynamic or weight_int8, without per_channel"
        )
    if scheme.activations == "static":
        _warn_of_unknown_ops(needs)
        scheme = dataclasses.replace(scheme, precision=_static_dtype(scheme, needs))
        include += tuple(kind for op, kind in _LISTED_KINDS.items() if op in (needs.ops or ()))
    elif integer_io:
        raise DelegateError(f"integer_io needs fixed scales, which {name} lacks; use a static scheme")
    taken = needs.activation_dtypes if scheme.activations == "static" else ["int4"] * (in_groups) + ["int8"]
    return dataclasses.replace(
        scheme,
        name=name,
        per_channel=needs.per_channel_weights if per_channel is None else per_channel,
        group_size=group_size,
        needs=needs,
        include=(*scheme.include, *include),
        precisions=_checked_precisions({} if precisions is None else precisions, [*taken, FLOAT]),
        integer_io=bool(integer_io),
    )


def _static_dtype(scheme: Scheme, needs: QuantizationNeeds) -> str:
    fitting = [dtype for dtype in needs.activation_dtypes if dtype == (scheme.precision or dtype.replace("16", "8"))]
    if not fitting:
        other = "static_int16" if set(needs.activation_dtypes) == {"int16"} else "static"
        raise UnsupportedError(f"the backend takes no {scheme.precision or '8-bit'} activations; use scheme={other!r}")
    return fitting[0]


def _checked_precisions(precisions: Mapping[str, str], taken: Sequence[str]) -> dict[str, str]:
    if not isinstance(precisions, Mapping) or not all(isinstance(name, str) for name in precisions):
        raise DelegateError(
            f"precision maps layer names, as in precision={{'head': {taken[-2]!r}}}, not {precisions!r}"
        )
    for name, precision in precisions.items():
        if precision not in taken:
            raise UnsupportedError(
                f"{name} cannot have the precision {precision!r}: this scheme and backend take {', '.join(taken)}"
            )
    return dict(precisions)


def _warn_of_unknown_ops(needs: QuantizationNeeds) -> None:
    for field in ("ops", "output_ranges", "shared_scales"):
        for name in sorted(set(getattr(needs, field) or ()) - ops.OPS.keys(), key=str):
            close = difflib.get_close_matches(str(name), ops.OPS, 3, 0)
            text = (
                f"the backend's QuantizationNeeds.{field} names {name!r}, which is no core op; the nearest are {close}"
            )
            warnings.warn(text, stacklevel=4)
