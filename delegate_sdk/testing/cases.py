"""Families of cases, one for each op or chain in each scheme, and how to draw and shrink their members."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from delegate_sdk.errors import DelegateError
from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.ir import Array, Graph, Value
from delegate_sdk.ops import OPS, interpreter
from delegate_sdk.testing.chains import CHAINS, LINEAR_CHAINS
from delegate_sdk.testing.generic import guess
from delegate_sdk.testing.recipes import RECIPES, Recipe
from delegate_sdk.testing.sketch import DYNAMIC, PLAIN, STATIC, STATIC_INT16, WEIGHT_ONLY, Scheme, Sketch

_FLOATS = PLAIN[:4]
_SCHEMES: dict[str, Sequence[Scheme]] = {
    "fused": (),  # its kinds are each backend's own
    "routine": (),  # it has no type rule to draw operands by
    **dict.fromkeys(("quantize_rowwise", "dequantize_rowwise", "segment_matmul"), _FLOATS),
    **dict.fromkeys(("embedding_bag", "lstm", "gru", "rnn", "expert_linear"), _FLOATS + WEIGHT_ONLY),
    **dict.fromkeys(("linear", "conv", "conv_transpose", "take"), PLAIN + STATIC + WEIGHT_ONLY),
    **dict.fromkeys(("quantize", "dequantize", "choose_qparams", "quantize_dynamic", "dequantize_dynamic"), _FLOATS),
    **dict.fromkeys(("rescale", "reinterpret"), STATIC),
    **dict.fromkeys(("dynamic_linear", "grouped_linear"), DYNAMIC),
    "mixed_linear": PLAIN[:1],
    "grouped_attention": _FLOATS,
    **dict.fromkeys(("convert", "bitcast", "random"), PLAIN),
    "fft": _FLOATS,
    **dict.fromkeys(CHAINS, PLAIN[:2] + STATIC),
    **dict.fromkeys(LINEAR_CHAINS, PLAIN[:2] + STATIC + WEIGHT_ONLY + DYNAMIC),
    **dict.fromkeys(("quantize+dequantize", "dequantize_rowwise+lookup"), PLAIN[:3]),
}
# These have many more paths through a kernel than the rest, so they get that many times the cases.
_EFFORT = {"conv": 6, "conv_transpose": 2, "matmul": 2, "attention": 3, "mixed_linear": 2}
_EFFORT |= dict.fromkeys(("linear", "dynamic_linear", "grouped_linear", "grouped_attention"), 4)
_TRIES, _GUESSES, _SHRINK_TRIES = 8, 40, 300


class Case(NamedTuple):
    graph: Graph
    calls: Sequence[Sequence[Array]]
    seed: int
    choices: Sequence[int]


class Family(NamedTuple):
    name: str
    scheme: Scheme
    recipe: Recipe
    finite: bool  # whether to keep NaN and infinity out of inputs
    static: bool  # whether to keep named dimensions out of shapes
    needs: QuantizationNeeds | None = None  # what most of its cases suit, if the backend asks for anything
    ties: bool = False  # whether some cases have scales that make many results exact halves

    def build(self, seed: int, replay: Sequence[int] | None = None) -> Case | None:
        """The case, unless the type rules refuse it or it has no defined result."""
        sketch = Sketch(self.scheme, seed, replay, self.finite, self.static, self.needs, self.name, self.ties)
        with contextlib.suppress(DelegateError, ValueError, IndexError):
            made = self.recipe(sketch)
            whole = made.producer.outputs if isinstance(made, Value) and made.producer else made
            sketch.finish([whole] if isinstance(whole, Value) else whole)
            graph = sketch.graph
            graph.prune()
            graph.verify()
            for sizes, arrays in zip(sketch.sizes[:2], sketch.calls, strict=False):
                fixed = graph.copy(sizes) if sizes else graph
                if sizes:
                    fixed.verify()
                interpreter(fixed)(*arrays)
            bound = {str(size) for value in graph.inputs for size in value.shape}
            if graph.inputs and all(name in bound or name not in str(graph) for name in sketch.sizes[0]):
                return Case(graph, sketch.calls, seed, sketch.choices)
        return None

    def planned(self, count: int) -> int:
        is_listed = self.needs and self.name.partition("+")[0] in (self.needs.ops or ())
        return count * _EFFORT.get(self.name, 1) * (2 if is_listed else 1)

    def patience(self, count: int) -> int:
        """How many cases may all be declined before the rest are dropped."""
        return max(self.planned(count) // 3, 4)

    def cases(self, count: int, seed: int) -> Iterator[Case]:
        """Up to `planned(count)` cases; none if the op is not defined on the scheme."""
        known = self.name in RECIPES or self.name in CHAINS or OPS[self.name].elementwise
        misses, label = 0, f"{self.name} {self.scheme.name} {seed}"
        for index in range(self.planned(count)):
            seeds = (zlib.crc32(f"{label} {index} {n}".encode()) for n in range(_TRIES if known else _GUESSES))
            if case := next(filter(None, map(self.build, seeds)), None):
                yield case
            elif (misses := misses + 1) > index:
                return

    def shrink(self, case: Case, fails: Callable[[Case], object]) -> Case:
        """A simpler case that still `fails`: each choice as low as it goes, then as few calls as show the fault."""
        tries, before = 0, None
        while before is not case:
            before, at = case, 0
            while at < len(case.choices) and tries < _SHRINK_TRIES:
                choice = case.choices[at]
                for lower in sorted({0, 1, choice // 2, choice - 1} & set(range(choice))):
                    tries += 1
                    smaller = self.build(case.seed, [*case.choices[:at], lower, *case.choices[at + 1 :]])
                    if smaller and fails(smaller):
                        case = smaller
                        break
                at += 1
        subsets = ([call] for call in case.calls), [case.calls[:2]]
        return next(filter(fails, (case._replace(calls=calls) for group in subsets for calls in group)), case)


def families(finite: bool, static: bool, needs: QuantizationNeeds | None = None, ties: bool = False) -> list[Family]:
    guessed: dict[str, Recipe] = {name: functools.partial(guess, definition=OPS[name]) for name in sorted(OPS)}
    needs = needs or QuantizationNeeds()
    asks = dataclasses.replace(needs, activation_dtypes=(), float_kernels=False) != QuantizationNeeds(
        activation_dtypes=()
    )

    def schemes(name: str) -> Iterator[Scheme]:
        for scheme in _SCHEMES.get(name, PLAIN + STATIC):
            yield from [scheme, *[STATIC_INT16] * (scheme is STATIC[-1] and "int16" in needs.activation_dtypes)]

    def suited(scheme: Scheme) -> QuantizationNeeds | None:
        is_taken = scheme.codes is not None and scheme.codes.name in needs.activation_dtypes
        return needs if is_taken and (asks or ties or scheme is STATIC_INT16) else None

    recipes = (guessed | RECIPES | CHAINS).items()
    return [Family(name, s, recipe, finite, static, suited(s), ties) for name, recipe in recipes for s in schemes(name)]
