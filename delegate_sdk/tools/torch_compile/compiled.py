"""Exports and lowers an ATen graph when it is first called, and again when its weights change."""

import dataclasses
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

import delegate_sdk
from delegate_sdk.errors import DelegateError, InputError, UnsupportedError
from delegate_sdk.ir.signature import GENERATOR
from delegate_sdk.ir.torch_tensors import to_torch
from delegate_sdk.lowering.pipeline import find_targets
from delegate_sdk.runtime.session import open_program
from delegate_sdk.tools.torch_compile.views import Split
from delegate_sdk.tools.torch_compile.weights import Frozen, can_freeze

_MAX_LOWERINGS = 8  # for one graph and set of weights; the oldest goes
_RESTLESS = 3  # a weight that changed before this many calls in a row is really an input


@dataclasses.dataclass(frozen=True)
class Settings:
    backends: Sequence[object]
    options: Mapping[str, Mapping[str, Any]] | None = None
    load_options: Mapping[str, Mapping[str, Any]] | None = None
    strict: bool = False
    threads: int | None = None
    check_weights: str = "content"

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise DelegateError(f"the delegate backend has no option {unknown[0]!r}; it has {', '.join(known)}")
        if "backends" not in given:
            raise DelegateError("name the backends, as in torch.compile(..., options={'backends': ['xnnpack_like']})")
        settings = cls(**given)
        if settings.check_weights not in ("content", "version"):
            raise DelegateError(f"check_weights must be 'content' or 'version', not {settings.check_weights!r}")
        return settings


@dataclasses.dataclass
class _Model:
    """Dynamo gives every instance of a module's class the same graph, each with its own weights."""

    weights: dict[int, Frozen]
    lowerings: list["_Lowering"] = dataclasses.field(default_factory=list)


class Compiled:
    _boxed_call = True  # AOTAutograd passes one list

    def __init__(self, module: Any, weights: Collection[int], settings: Settings) -> None:
        self._split, self._settings = Split(module), settings
        self._examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._weights = [index for index in sorted(weights) if _is_fixed(self._examples[index])]
        self._static = any(
            t.plugin.backend.limits.static_shapes for t in find_targets(settings.backends, settings.options)
        )
        self._models: dict[tuple[int, ...], _Model] = {}
        self._streaks: dict[int, int] = {}
        self._lock = threading.RLock()

    def __call__(self, args: list[Any]) -> Any:
        if not self._split.results:
            return self._split.finish(args, [])
        for arg in args:
            if isinstance(arg, torch.Tensor) and not arg.is_cpu:
                raise InputError(f"the delegate backend takes CPU tensors, and got one on {arg.device}; move it")
        with self._lock:
            model = self._model(args)
            lowering = next((each for each in model.lowerings if each.fits(args)), None)
            if lowering is None:
                lowering = _Lowering(
                    self._split.core, self._examples, args, model.weights, self._settings, self._static
                )
                model.lowerings = [lowering, *model.lowerings[: _MAX_LOWERINGS - 1]]
        return self._split.finish(args, lowering.run(args))

    def _model(self, args: Sequence[Any]) -> _Model:
        key = tuple([args[index].data_ptr() for index in self._weights])
        if (model := self._models.get(key)) is not None:
            changed = [i for i, frozen in model.weights.items() if not frozen.matches(args[i])]
            self._streaks = {index: self._streaks.get(index, 0) + 1 for index in changed}
            if not changed:
                return model
            if restless := [index for index in changed if self._streaks[index] >= _RESTLESS]:
                warnings.warn(
                    f"{len(restless)} of the model's weights change before every call, so they become inputs; "
                    "backends may leave the layers that read them to the host",
                    RuntimeWarning,
                    stacklevel=2,
                )
                self._weights = [index for index in self._weights if index not in restless]
                self._models.clear()
                return self._model(args)
        alive = {k: m for k, m in self._models.items() if not any(w.is_orphaned for w in m.weights.values())}
        by_content = self._settings.check_weights == "content"
        model = _Model({index: Frozen(args[index], by_content) for index in self._weights if can_freeze(args[index])})
        self._models = alive | {key: model}
        return model


def _is_fixed(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(isinstance(size, int) for size in example.shape)


def _layout(arg: Any) -> Any:
    return (tuple(arg.shape), arg.stride()) if isinstance(arg, torch.Tensor) else arg


class _Lowering:
    """One session, for the calls that meet the conditions under which it was exported."""

    def __init__(
        self,
        core: Any,
        examples: Sequence[Any],
        args: Sequence[Any],
        weights: Mapping[int, Frozen],
        settings: Settings,
        static: bool,
    ) -> None:
        self._tensors = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) and i not in weights]
        varying = {
            index: [] if static else [a for a, size in enumerate(examples[index].shape) if not isinstance(size, int)]
            for index in self._tensors
        }
        axes = {examples[i].shape[axis].node.expr: (i, axis) for i in self._tensors for axis in varying[i]}
        # Dynamo also passes sizes as integers. Those of tensors are read from them, and the others are baked in.
        sizes = {
            i: axes[e.node.expr] for i, e in enumerate(examples) if isinstance(e, torch.SymInt) and e.node.expr in axes
        }
        self._baked = {i: arg for i, arg in enumerate(args) if not isinstance(arg, torch.Tensor) and i not in sizes}
        self._reads_storage = any("as_strided" in str(node.target) for node in core.graph.nodes)
        with torch.inference_mode(False), torch.no_grad():
            exported = torch.export.export(
                _Wrapper(core, self._tensors, sizes, self._baked, weights),
                tuple(_blank(args[index], "cpu") for index in self._tensors),
                dynamic_shapes=(tuple(dict.fromkeys(v, torch.export.Dim.AUTO) for v in varying.values()),)
                if any(varying.values())
                else None,
            )
        fakes = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
        fakes = fakes[len(fakes) - len(self._tensors) :]
        symbolic = (size.node.shape_env for fake in fakes for size in fake.shape if isinstance(size, torch.SymInt))
        self._environment = next(symbolic, None)
        # Export may assume more about sizes than Dynamo's guards promise.
        self._guards = self._environment and self._environment.produce_guards_expression(fakes, ignore_static=False)
        self._known = {tuple([_layout(args[index]) for index in self._tensors])}
        program = delegate_sdk.lower(exported, settings.backends, settings.options, settings.strict)
        self._draws = GENERATOR in program.state
        used = {step["backend"] for step in program.describe()["steps"]}
        listed = {target.name for target in find_targets(settings.backends, settings.options)}
        options = {k: v for k, v in (settings.load_options or {}).items() if k in used or k not in listed}
        self._session = open_program(program, settings.threads, False, options, settings.backends)

    def fits(self, args: Sequence[Any]) -> bool:
        if any(args[index] != value for index, value in self._baked.items()):
            return False
        layouts = tuple([_layout(args[index]) for index in self._tensors])
        if layouts not in self._known and self._guards:
            blanks = [_blank(args[index], "meta") for index in self._tensors]
            if self._environment is not None and self._environment.evaluate_guards_expression(self._guards, blanks):
                self._known.add(layouts)
        return layouts in self._known

    def run(self, args: Sequence[Any]) -> list[Any]:
        tensors = [args[index] for index in self._tensors]
        if self._reads_storage and any(x.storage_offset() or not x.is_contiguous() for x in tensors):
            raise UnsupportedError("the model uses as_strided, and an input is a view of a larger tensor; pass a clone")
        if self._draws:  # seeded by PyTorch's generator, so that torch.manual_seed decides the numbers
            with self._session.clone(seed=int(torch.randint(1 << 62, ()))) as session:
                results = session.run(*tensors)
        else:
            results = self._session.run(*tensors)
        return [to_torch(y) if isinstance(y, np.ndarray) else y for y in results]


def _blank(tensor: Any, device: str) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """The graph as export wants it: weights as buffers, and only tensors as inputs."""

    def __init__(
        self,
        core: Any,
        tensors: Sequence[int],
        sizes: Mapping[int, tuple[int, int]],
        baked: Mapping[int, Any],
        weights: Mapping[int, Frozen],
    ) -> None:
        super().__init__()
        self.core, self._places = core, (tuple(tensors), dict(sizes), dict(baked), tuple(weights))
        for index, frozen in weights.items():
            self.register_buffer(f"weight_{index}", frozen.copy)

    def forward(self, *inputs: Any) -> Any:
        tensors, sizes, baked, weights = self._places
        args = dict(zip(tensors, inputs, strict=True)) | baked | {i: getattr(self, f"weight_{i}") for i in weights}
        args |= {index: args[tensor].shape[axis] for index, (tensor, axis) in sizes.items()}
        with torch.fx.traceback.preserve_node_meta():  # keeps the model's source lines for errors
            return torch.fx.Interpreter(self.core).run(*(args[index] for index in sorted(args)))
