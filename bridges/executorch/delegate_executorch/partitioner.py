"""What ExecuTorch calls while it lowers a program."""

import functools
import logging
import tempfile
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult

import delegate_sdk
from delegate_executorch.claims import settle
from delegate_executorch.grouping import Grouping, is_dequantize
from delegate_executorch.programs import Region, as_aten, op_name, torch_op, whole

logger = logging.getLogger("delegate_executorch")

_LOWER = "delegate_executorch.lower"  # in a node's metadata; a compile spec could hold no backend that is an object
# ExecuTorch would break these into smaller ops, which hides them from a backend's kernels.
_WHOLE = {
    "linear", "matmul", "scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu",
    "layer_norm", "rms_norm", "group_norm", "instance_norm", "linalg_vector_norm",
    "silu", "mish", "hardswish", "hardsigmoid", "softplus", "prelu",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "max_pool1d", "max_pool2d", "embedding_bag",
    "upsample_linear1d", "upsample_bicubic2d", "upsample_trilinear3d", "upsample_nearest1d", "upsample_nearest3d",
}  # fmt: skip


class DelegatePartitioner(Partitioner):  # type: ignore[misc]
    """Gives `backends` what they take, for `to_edge_transform_and_lower`.

    They, `options` and `extensions` are as for `delegate_sdk.lower`. What they decline is left to ExecuTorch, or to its
    next partitioner, and the logger "delegate_executorch" says why.
    A region holds each mutable buffer that only it uses; `own_state=False` leaves all of them to ExecuTorch.
    """

    def __init__(
        self,
        backends: Sequence[object],
        options: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        extensions: Sequence[object] = (),
        own_state: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(backends, list | tuple) or not backends:
            raise delegate_sdk.DelegateError(f"backends must be a list, as in ['xnnpack_like'], not {backends!r}")
        self._lower = functools.partial(delegate_sdk.lower, backends=backends, options=options, extensions=extensions)
        self._own_state = own_state
        self._kept = weakref.WeakKeyDictionary[Any, list[Any]]()
        # ExecuTorch shows every method to `ops_to_not_decompose` before it partitions any, and again after the last.
        self._methods_by_buffer, self._mutated = Counter[str](), set[str]()

    def ops_to_not_decompose(self, ep: Any) -> tuple[list[Any], None]:
        """Those big ops of which the backends take every node, since ExecuTorch could not run one that they left."""
        if ep.dialect == "EDGE":
            self._methods_by_buffer.clear()
            self._mutated.clear()
            return [], None
        if ep not in self._kept:
            signature = ep.graph_signature
            self._methods_by_buffer.update(signature.buffers)
            self._mutated.update(signature.buffers_to_mutate.values())
            _unshare_dequantizes(ep.graph_module)
            graphs = [module.graph for module in ep.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
            big = [node for graph in graphs for node in graph.nodes if op_name(node) in _WHOLE]
            taken = self._regions(ep)[1].taken if big else set()
            self._kept[ep] = [*{node.target for node in big} - {node.target for node in big if node not in taken}]
        return self._kept[ep], None

    def partition(self, exported_program: Any) -> Any:
        regions, grouping = self._regions(exported_program)
        tags = {}
        for index, region in enumerate(regions):
            tags[tag := f"delegate_sdk_{index}"] = DelegationSpec(DelegateSdkBackend.__name__, [])
            for node in (*region.weights, *region.nodes):
                node.meta["delegation_tag"] = tag
            region.nodes[0].meta[_LOWER] = self._lower
            _log_copies(region, grouping)
        _log_lost_writes(exported_program, grouping)
        for node in exported_program.graph.nodes:
            if node in grouping.reasons:
                what = torch_op(node) or getattr(node.target, "__name__", node.target)
                logger.warning("%s (%s) is left to ExecuTorch: %s", node.name, what, grouping.reasons[node])
        return PartitionResult(exported_program, tags)

    def _regions(self, program: Any) -> tuple[list[Region], Grouping]:
        shared = {name for name in self._mutated if self._methods_by_buffer[name] > 1}
        grouping = Grouping(program, shared, self._own_state)
        return settle(grouping, program.range_constraints, self._lower), grouping


class DelegateSdkBackend(BackendDetails):  # type: ignore[misc]
    """ExecuTorch finds it by its name, which a .pte file then holds."""

    @staticmethod
    def preprocess(edge_program: Any, compile_specs: Any) -> Any:
        lower = next((node.meta[_LOWER] for node in edge_program.graph.nodes if _LOWER in node.meta), None)
        if lower is None:
            raise delegate_sdk.DelegateError("this backend lowers only the regions that DelegatePartitioner makes")
        program = lower(as_aten(whole(edge_program), edge_program.range_constraints), strict=True)
        with tempfile.TemporaryDirectory() as folder:
            program.save(path := Path(folder) / "region.dlg")
            return PreprocessResult(path.read_bytes())


def _unshare_dequantizes(module: Any) -> None:
    """Gives each user a dequantize of its own, so that an edge can fall before one and not the others.

    PT2E quantizers do this themselves. It cannot wait for `partition`, which may not change the graph.
    """
    for node in [node for node in module.graph.nodes if is_dequantize(node)]:
        for user in [user for user in node.users if user.op != "output"][1:]:
            with module.graph.inserting_after(node):
                user.replace_input_with(node, module.graph.node_copy(node))
    module.recompile()


def _log_lost_writes(program: Any, grouping: Grouping) -> None:
    """ExecuTorch takes any buffer among the new values for the old one, changed in place. No region can hold it."""
    for old, new in grouping.writes.items():
        if new is not old and new.name in program.graph_signature.inputs_to_buffers:
            logger.warning(
                "ExecuTorch 1.4 drops the copy of the buffer %s into %s, so later calls give wrong results; "
                "compute the new value, as in a.copy_(b * 1)",
                new.name,
                old.name,
            )


def _log_copies(region: Region, grouping: Grouping) -> None:
    for node in (*region.inputs, *region.outputs):
        value = node.meta["val"]
        if node in grouping.writes:
            logger.warning(
                "the buffer %s stays with ExecuTorch, which copies it on each call, and loses its exported value "
                "unless you add InitializedMutableBufferPass",
                node.name,
            )
        elif isinstance(value, torch.Tensor) and not torch._prims_common.is_contiguous_or_false(value):
            logger.warning("%s is not in the contiguous dim order, so it is copied at a region's edge", node.name)
