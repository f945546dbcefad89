"""The reference runtime: each op's numpy meaning, one after another. It runs host steps and any payload."""

from collections.abc import Sequence

import numpy as np

from delegate_sdk.hooks import Executable, Run, in_place_updates
from delegate_sdk.ir import Array, Graph, Node
from delegate_sdk.ir.op import Kernel
from delegate_sdk.ops import interpreter


class Reference(Executable):
    thread_safe = True
    updates_in_place = True

    def plan(self, graph: Graph) -> Run:
        pairs = in_place_updates(graph)
        updaters = {graph.outputs[index].producer for index in pairs}

        def kernel_for(node: Node) -> Kernel:
            def update(target: Array, *operands: Array) -> list[Array]:
                node.op.update(target, *operands)
                return [target]

            return update if node in updaters else node.op.kernel(node)

        compute = interpreter(graph, kernel_for)

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            operands = list(inputs)
            for result, operand in pairs.items():
                if outputs[result] is not inputs[operand]:
                    np.copyto(outputs[result], inputs[operand])
                operands[operand] = outputs[result]
            for output, value in zip(outputs, compute(*operands), strict=True):
                assert (output.dtype, output.shape) == (value.dtype, value.shape), "an op disagrees with its type rule"
                if value is not output:
                    np.copyto(output, value)

        return run
