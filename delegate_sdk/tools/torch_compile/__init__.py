"""`torch.compile(model, backend="delegate", options={"backends": [...]})`, for inference.

AOTAutograd gives a functional ATen graph, and itself applies mutation and restores aliasing around it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.tools.torch_compile.compiled import Compiled, Settings


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode is not None:
        raise DelegateError(
            f"the delegate backend has no mode {mode!r}; drop it, and give options={{'backends': [...]}}"
        )
    settings = Settings.of(options or {})
    results = module.graph.output_node().args[0]
    needs_grad = [getattr(getattr(node, "meta", {}).get("example_value"), "requires_grad", False) for node in results]
    # With gradients on, AOTAutograd would build a training graph, which returns every activation.
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    grad_afterwards = switches[-1].args[0] if switches else None
    for node in switches:
        module.graph.erase_node(node)
    module.recompile()

    recording = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs)

    def compile_graph(graph: Any, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
        known = torch._guards.TracingContext.get().fw_metadata
        if recording and known.mutated_inp_runtime_indices:  # autograd would never hear of the change
            raise UnsupportedError("the model changes an input or a buffer in place; call it under torch.no_grad()")
        weights = set(known.static_input_indices) - set(known.mutated_inp_runtime_indices)
        return Compiled(graph, weights, settings)

    with torch.no_grad():
        compiled = aot_autograd(fw_compiler=compile_graph, keep_inference_input_mutations=False)(module, example_inputs)

    def run(*args: Any) -> Any:
        with torch.no_grad():
            outputs = compiled(*args)
        if any(needs_grad):
            with torch.enable_grad():
                anchor = torch.empty(0, requires_grad=True)
                outputs = [_guard(y, anchor) if need else y for y, need in zip(outputs, needs_grad, strict=True)]
        if grad_afterwards is not None:
            torch._C._set_grad_enabled(grad_afterwards)
        return outputs

    return run


def _guard(output: Any, anchor: Any) -> Any:
    return _NoBackward.apply(anchor, [output])


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    """Without it, a backward pass would quietly leave out the compiled part's gradients."""

    @staticmethod
    def forward(context: Any, anchor: Any, boxed: list[Any]) -> Any:
        return boxed[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise UnsupportedError("the delegate backend is for inference; train the model uncompiled, or with another")
