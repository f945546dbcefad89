"""A model's steps with the operands that they really get, for the conformance kit to cut cases from."""

from collections.abc import Sequence

from delegate_sdk.errors import InputError
from delegate_sdk.format.limits import DEFAULT_LIMITS
from delegate_sdk.format.parts import Step
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Array, Graph
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.tools import calls
from delegate_sdk.tools.files import read_model
from delegate_sdk.tools.sizes import choose_sizes
from delegate_sdk.tools.watching import watched_session


def step_samples(path: str) -> list[tuple[Graph, Sequence[Array]]]:
    """Each method is called once on the reference runtime, with generated inputs. A step's first run counts."""
    program, found = read_model(path, DEFAULT_LIMITS), dict[int, tuple[Graph, Sequence[Array]]]()

    def watch(step: Step, executable: Executable, graph: Graph) -> Run:
        run = executable.plan(graph)

        def noted(operands: Sequence[Array], results: Sequence[Array]) -> None:
            if id(step) not in found:
                found[id(step)] = graph, [operand.copy() for operand in operands]
            run(operands, results)

        return noted

    for name, method in program.methods.items():
        sizes, problem = choose_sizes(method, method.variants[0], {})
        if problem:
            raise InputError(f"found no sizes to run {name} of {path} with: {problem}; export it with fixed sizes")
        args, kwargs = calls.nest(method, calls.example_inputs(method, sizes))
        with watched_session(program, name, StepLoader(program, 1, True), DEFAULT_LIMITS, 0, watch) as session:
            session.run(*args, **kwargs)
    return list(found.values())
