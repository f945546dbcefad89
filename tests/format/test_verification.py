"""Files with true checksums and false contents are refused before a plugin sees them."""

import numpy as np
import pytest
from support import format_samples
from support.flat_tables import falsify
from support.small_graphs import F32, chain, floats, lowered

import delegate_sdk
from delegate_sdk import DelegateError, FormatError, LoadLimits, ops
from delegate_sdk.format.limits import check_arena
from delegate_sdk.format.reader import read_program
from delegate_sdk.ir import Graph, symbol

RELU = ops.OPS["relu"]()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dlg"


METHOD = "methods.0"
VARIANT = f"{METHOD}.variants.0"
STEP = f"{VARIANT}.steps.0"
GRAPH = f"{STEP}.payload.graph"
SYMBOL = f"{METHOD}.inputs.types.0.shape.items.0.items.0.items.0"
LIES = [
    ("stateful", "methods", [], "no methods"),
    ("stateful", f"{METHOD}.variants", [], "no variant"),
    ("stateful", f"{METHOD}.positional", 2, "positional"),
    ("stateful", f"{METHOD}.reads", ["total", "other"], "state that it or the file lacks"),
    ("stateful", f"{METHOD}.reads", ["cache", "total"], "the state cache is no"),
    ("stateful", f"{METHOD}.writes", ["cache", "total"], "cannot replace"),
    ("stateful", f"{METHOD}.writes", ["total", "total"], "twice"),
    ("stateful", f"{METHOD}.writes", ["total"], "outputs do not fit"),
    ("stateful", f"{METHOD}.mutates", [1], "changes an input that it lacks"),
    ("stateful", f"{METHOD}.result.kind", "os.system", "unknown kind"),
    ("stateful", f"{METHOD}.result.kind", "dict", "keys are wrong"),
    ("stateful", f"{METHOD}.result.children.0.kind", "number", "not a scalar"),
    ("stateful", f"{METHOD}.arguments.children.0.kind", "constant", "inputs do not fit"),
    ("stateful", "state.values.0.constant", -1, "no initial value"),
    ("stateful", "state.values.0.name", "cache", "repeated"),
    ("stateful", f"{VARIANT}.steps", [], "no step makes"),
    ("stateful", f"{VARIANT}.values.inputs", [0, 0, 2], "defined twice"),
    ("fused", f"{STEP}.inputs", [1], "before it is made"),
    ("fused", f"{STEP}.outputs", [0], "exists already"),
    ("fused", f"{STEP}.outputs", [9], "out of range"),
    ("fused", f"{STEP}.payload.opaque", True, "opaque"),
    ("fused", f"{GRAPH}.nodes.0.inputs", [1], "before its operands"),
    ("fused", f"{GRAPH}.nodes.0.outputs", [], "no result"),
    ("fused", f"{GRAPH}.ops.0.name", "os.system", "does not know; upgrade"),
    ("fused", f"{GRAPH}.ops.0.version", 2, "does not know; upgrade"),
    ("fused", f"{GRAPH}.types.0.dtype", "object", "does not know; upgrade"),
    ("fused", f"{GRAPH}.types.0.shape.ints", [2, -3], "negative size"),
    ("fused", f"{GRAPH}.types.0.shape.ints", [0, 2**31, 2**31], "overflows"),
    ("fused", f"{GRAPH}.types.0.shape.kind", "Int", "not made of sizes"),
    ("fused", f"{GRAPH}.types.0.shape", None, "lacks its shape"),
    ("int8", "constants.0.offset", 2**63, "outside the file"),
    ("int8", "constants.1.offset", 0, "overlap"),
    ("int8", "constants.0.size", 1, "does not fit its type"),
    ("int8", "constants.0.encoding", 3, "does not fit its type"),
    ("float_layers", f"{GRAPH}.ops.0.attribute_values.0.ints", [0, 1], "stride"),
    ("float_layers", f"{GRAPH}.ops.0.attribute_values.0.ints", [2**62, 1], "31 bits"),
    ("float_layers", f"{GRAPH}.ops.0.attribute_values.0.kind", "Nothing", "cannot have stride"),
    ("dynamic", f"{SYMBOL}.ints", [1, 99], "two different bounds"),
    ("dynamic", f"{SYMBOL}.text", "m", "no input's shape gives the dimension n"),
]


@pytest.mark.parametrize(("sample", "place", "value", "message"), LIES, ids=[lie[3] for lie in LIES])
def test_a_false_field_is_refused(path, sample, place, value, message):
    format_samples.program("host", [sample]).save(path)
    falsify(path, place, value)
    with pytest.raises(FormatError, match=message):
        read_program(path)


@pytest.mark.parametrize(("name", "needed"), [("nodes", 3), ("rank", 2), ("nesting", 7), ("arena_bytes", 72)])
def test_each_limit_is_exact_and_adjustable(path, name, needed):
    format_samples.program("host", ["fused"]).save(path)
    assert read_program(path, limits=LoadLimits(**{name: needed})).methods
    with pytest.raises(FormatError, match=rf"{needed}, over the limit of {needed - 1}.*LoadLimits\({name}="):
        read_program(path, limits=LoadLimits(**{name: needed - 1}))


@pytest.mark.parametrize("limits", [None, {"nodes": 1}, LoadLimits(rank=0), LoadLimits(nodes=1e9)], ids=str)
def test_wrong_limits_are_refused(path, limits):
    with pytest.raises(DelegateError, match="limits must be"):
        read_program(path, limits=limits)


def test_a_small_file_cannot_claim_a_huge_tensor(path):
    lowered(chain(floats(1), ops.Expand((2**40,)), RELU), ["xnnpack_like"]).save(path)
    with pytest.raises(FormatError, match="arena_bytes"):
        delegate_sdk.load(path)


@pytest.mark.parametrize("as_state", [False, True])
def test_zeros_count_although_they_are_not_stored(path, as_state):
    graph, zeros = Graph(), np.zeros(1 << 20, F32)
    graph.outputs = [graph.constant(zeros[:1] if as_state else zeros)]
    program = lowered(graph)
    type(program)(program.methods, {"cache": zeros} if as_state else {}).save(path)
    assert path.stat().st_size < 4096
    with pytest.raises(FormatError, match=r"all-zero.*arena_bytes"):
        read_program(path, limits=LoadLimits(arena_bytes=1 << 20))


def test_the_arena_counts_what_is_alive_at_each_size():
    tanh = ops.OPS["tanh"]()
    (variant,) = lowered(chain(floats(symbol("n")), *[tanh] * 20)).methods["forward"].variants
    limits = LoadLimits(arena_bytes=4 * 4 * 100)  # the input, the output and two between
    check_arena(variant, {"n": 100}, limits)
    with pytest.raises(FormatError, match=r"'n': 101.*1616, over"):
        check_arena(variant, {"n": 101}, limits)


@pytest.mark.parametrize(
    ("type_", "op", "message"),
    [
        (floats(1, 1, 4), ops.Resize("nearest", (8,), (1e-45,)), "nearly zero"),
        (floats(2, 0), ops.Pad((0, 1), (0, 0), "edge"), "nothing to repeat"),
        (floats(2).with_dtype(np.dtype("int8")), ops.Pad((1,), (0,), value=-np.inf), "does not fit int8"),
    ],
)
def test_type_rules_refuse_attributes_that_no_kernel_could_run(type_, op, message):
    with pytest.raises(DelegateError, match=message):
        chain(type_, op)
