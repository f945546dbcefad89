"""An editable copy of an exported program.

The graph is edited and never traced again, so its symbolic sizes, guards, signature and source lines all stay.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx.node import map_arg

from delegate_sdk.frontend.decompose import mutates
from delegate_sdk.frontend.functional import functional_twin, make_functional
from delegate_sdk.frontend.weights import STATE_WRITES

aten = torch.ops.aten
_VIEWS = (aten.t.default, aten.numpy_T.default, aten.transpose.int, aten.permute.default, aten.detach.default)
CASTS = (aten._to_copy.default, aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.type_as.default)
HALVES = (torch.float16, torch.bfloat16)


def dtype_of(node: Any) -> Any:
    """None unless the node is a tensor."""
    return getattr(node.meta.get("val"), "dtype", None) if isinstance(node, torch.fx.Node) else None


def is_dequantize(node: Any) -> bool:
    return node.op == "call_function" and "dequantize" in str(node.target)


def drop_checks(node: Any) -> None:
    """Erases the checks of a value's dtype that export puts before each cast. They would keep the value alive."""
    for check in [user for user in node.users if user.target is aten._assert_tensor_metadata.default]:
        node.graph.erase_node(check)


def _origin(node: Any) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack", "torch_fn") if key in node.meta}


class Draft:
    def __init__(self, exported: Any) -> None:
        self.source = source = make_functional(exported)
        self.module = torch.fx.GraphModule(source.graph_module, copy.deepcopy(source.graph))
        self.module.meta.update(source.graph_module.meta)
        for node, twin in [(node, functional_twin(node)) for node in self.graph.nodes if mutates(node)]:
            node.target = twin
        signature = copy.deepcopy(source.graph_signature)
        # By placeholder name, which later copies keep. Copying has just renamed any, like `input`, that it would.
        self.inputs = {node.name: spec for node, spec in zip(self.placeholders, signature.input_specs, strict=True)}
        self.outputs, self.example_inputs = signature.output_specs, source.example_inputs
        self.tensors = {**source.state_dict, **source.constants}
        self._taken = set(self.tensors)
        self._written = {spec.target for spec in self.outputs if spec.kind != OutputKind.USER_OUTPUT}
        examples = [node.meta.get("val") for node in self.graph.nodes]
        self._fake_mode = detect_fake_mode(examples) or FakeTensorMode()
        self._examples: dict[Any, Any] = {}
        self._numbers = itertools.count()
        self._find_end_of_buffers()

    def _find_end_of_buffers(self) -> None:
        # A signature lists parameters, then persistent buffers, then everything else.
        self._after_buffers = next(node for node in self.graph.nodes if not self._is_persistent(node))

    def copy(self) -> "Draft":
        """Its nodes have the same names, and it shares the tensors."""
        other = copy.copy(self)
        other.module = torch.fx.GraphModule(self.module, copy.deepcopy(self.graph))
        other.module.meta.update(self.module.meta)
        other.inputs, other.outputs = copy.deepcopy((self.inputs, self.outputs))
        other.tensors = dict(self.tensors)
        other._find_end_of_buffers()
        return other

    @property
    def graph(self) -> Any:
        return self.module.graph

    @property
    def placeholders(self) -> list[Any]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def user_inputs(self) -> list[Any]:
        return [node for node in self.placeholders if self.inputs[node.name].kind == InputKind.USER_INPUT]

    @property
    def user_outputs(self) -> dict[int, Any]:
        """The nodes that the caller gets, by their place among all the results."""
        results = enumerate(zip(self.outputs, self.graph.output_node().args[0], strict=True))
        return {
            place: node
            for place, (spec, node) in results
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, torch.fx.Node)
        }

    def set_output(self, place: int, node: Any) -> None:
        output = self.graph.output_node()
        output.args = ((*output.args[0][:place], node, *output.args[0][place + 1 :]),)

    def constant(self, node: Any) -> Any:
        """The tensor that `node` always holds, if it is a weight or a transposed one; else None."""
        if not isinstance(node, torch.fx.Node):
            return None
        if node.target in _VIEWS:
            base = self.constant(node.args[0])
            return None if base is None else node.target(base, *node.args[1:])
        target = self.inputs[node.name].target if node.op == "placeholder" else None
        tensor = None if target in self._written else self.tensors.get(target)
        return tensor.detach() if isinstance(tensor, torch.Tensor) else None

    def stored(self, node: Any) -> Any:
        """As `constant`, but a 16-bit weight is also seen through casts that lose nothing, and keeps its 16 bits."""
        target = getattr(node, "target", None)
        if target not in (*_VIEWS, *CASTS):
            return self.constant(node)
        if (base := self.stored(node.args[0])) is None:
            return None
        if target in _VIEWS:
            return target(base, *node.args[1:])
        return base if base.dtype in HALVES and dtype_of(node) in (base.dtype, torch.float32) else None

    def updates(self) -> dict[Any, Any]:
        """For each placeholder of state, the node that the next call reads there."""
        results = zip(self.outputs, self.graph.output_node().args[0], strict=True)
        written = {spec.target: result for spec, result in results if spec.kind in STATE_WRITES}
        targets = {node: self.inputs[node.name].target for node in self.placeholders}
        return {node: written[target] for node, target in targets.items() if target in written}

    def set_tensor(self, placeholder: Any, tensor: Any) -> None:
        placeholder.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        self.tensors[self.inputs[placeholder.name].target] = tensor

    def add_buffer(self, stem: str, tensor: Any) -> Any:
        name = next(n for i in self._numbers if (n := f"{stem}_{i}") not in self._taken)
        with self.graph.inserting_before(self._after_buffers):
            node = self.graph.placeholder(f"b_{name}")
        node.target = node.name
        self.inputs[node.name] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True)
        self.set_tensor(node, tensor)
        return node

    @staticmethod
    def set_argument(node: Any, name: str, value: Any) -> None:
        place = [parameter.name for parameter in node.target._schema.arguments].index(name)
        node.update_arg(place, value) if place < len(node.args) else node.update_kwarg(name, value)

    def _is_persistent(self, node: Any) -> bool:
        spec = self.inputs.get(node.name)
        return spec is not None and (spec.kind in (InputKind.PARAMETER, InputKind.TOKEN) or bool(spec.persistent))

    def call(self, user: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A new node just before `user`, from the same layer and source line."""
        with self.graph.inserting_before(user):
            node = self.graph.call_function(target, args, kwargs)
        self._describe(node, user)
        return node

    def call_after(self, value: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A new node that reads `value`, as early as can be, from its layer and source line."""
        with self.graph.inserting_after(self.placeholders[-1] if value.op == "placeholder" else value):
            node = self.graph.call_function(target, (value, *args), kwargs)
        self._describe(node, value)
        return node

    def call_giving(self, example: Any, user: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As `call`, for a known result. Tracing a recurrent layer would take every step, and fix their number."""
        with self.graph.inserting_before(user):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(_origin(user), val=example)
        return node

    def cast(self, user: Any, value: Any, dtype: Any) -> Any:
        return self.call(user, aten._to_copy.default, value, dtype=dtype)

    def retype(self, node: Any) -> Any:
        """For a node whose operands now have another dtype. Its users get the old one from the cast that this gives."""
        dtype, users = dtype_of(node), list(node.users)
        self._describe(node, node)
        cast = self.call_after(node, aten._to_copy.default, dtype=dtype)
        for user in users:
            user.replace_input_with(node, cast)
        return cast

    def _describe(self, node: Any, like: Any) -> None:
        node.meta.update(_origin(like))
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
        # torchao's ops take milliseconds on fake tensors, and a model's layers come in a few shapes.
        key = None
        if getattr(node.target, "namespace", "") == "torchao":
            operands = [(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args]
            key = node.target, repr((operands, kwargs))
        if key is None or key not in self._examples:
            environment = self._fake_mode.shape_env
            with self._fake_mode, environment.suppress_guards() if environment else contextlib.nullcontext():
                self._examples[key] = node.target(*args, **kwargs)
        node.meta["val"] = self._examples[key]

    def drop_unused(self) -> None:
        for node in [node for node in self.graph.nodes if self.stored(node) is not None]:
            drop_checks(node)
        self.graph.eliminate_dead_code()
        for node in self.placeholders:
            if not node.users and self.constant(node) is not None:
                self.graph.erase_node(node)
        used = {self.inputs[node.name].target for node in self.placeholders}
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if name in used}
        self._find_end_of_buffers()

    def finish(self) -> Any:
        """The new program. It shares unchanged weights and state with the source, as exports of one model do."""
        graph, source = self.graph, self.source
        self.drop_unused()
        inputs = [self.inputs[node.name] for node in self.placeholders]
        for node, spec in zip(self.placeholders, inputs, strict=True):
            node.name = spec.arg.name
        for spec, result in zip(self.outputs, graph.output_node().args[0], strict=True):
            if isinstance(result, torch.fx.Node):
                spec.arg = copy.copy(spec.arg)
                spec.arg.name = result.name
        kept = {spec.target: self.tensors[spec.target] for spec in inputs if spec.target}
        self.module.recompile()
        program = torch.export.ExportedProgram(
            root=self.module,
            graph=graph,
            graph_signature=ExportGraphSignature(inputs, self.outputs),
            state_dict={name: tensor for name, tensor in kept.items() if name not in source.constants},
            range_constraints=dict(source.range_constraints),
            module_call_graph=[
                entry if index == 0 else type(entry)(entry.fqn) for index, entry in enumerate(source.module_call_graph)
            ],
            example_inputs=self.example_inputs,
            constants={name: tensor for name, tensor in kept.items() if name in source.constants},
            verifiers=source.verifiers,
        )
        program._guards_code = list(source._guards_code)
        return program
