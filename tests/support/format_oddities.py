"""Files that are well typed and absurd, which changing bytes seldom makes: a conformance case with an attribute,
a size or a scale pushed to an edge, and its types inferred again."""

import contextlib
import functools

import numpy as np

from delegate_sdk import DelegateError, ops
from delegate_sdk.format.reader import _MALFORMED
from delegate_sdk.ir import Graph, Quantization
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.testing.cases import families

_INTEGERS = [-(2**63), -(2**31), -9, -2, -1, 0, 1, 2, 3, 7, 64, 1000, 2**16, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1]
_REALS = [float("nan"), float("inf"), float("-inf"), 0.0, -1.0, 1e-45, 3e38, 1e300]
_SCALES = [0.0, -1.0, 1e-45, 1e-20, 3e38]


@functools.cache
def _families():
    """Those of ops with attributes, weights or several nodes get most of the draws."""
    every = families(finite=False, static=False)
    plain = {name for name, op in ops.OPS.items() if op.elementwise and not op.fields}
    return every + [family for family in every if family.name not in plain] * 9


def _odd(value, random):
    if isinstance(value, tuple):
        at = random.randrange(len(value) + 1)
        if at == len(value):
            return random.choice((value[1:], value + value[-1:], value[::-1]))
        return (*value[:at], _odd(value[at], random), *value[at + 1 :])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice((value + 1, value - 1, random.choice(_INTEGERS), random.choice(_INTEGERS)))
    if isinstance(value, np.dtype):
        return np.dtype(random.choice(("bool", "uint8", "int8", "int32", "uint64", "float16", "float64")))
    return random.choice(_REALS) if isinstance(value, float) else "odd" if isinstance(value, str) else 0


def _odd_type(type_, random, constant):
    if (quant := type_.quant) and random.random() < 0.6:
        fields = [quant.scale, quant.zero_point, quant.qmin, quant.qmax]
        at = random.randrange(4)
        fields[at] = random.choice(_SCALES if at == 0 else [-(2**31), -129, -1, 0, 1, 255, 256, 2**31 - 1])
        return type_.with_dtype(type_.dtype, Quantization(*fields))
    if random.random() < 0.2:
        return type_.with_dtype(_odd(type_.dtype, random), quant)
    shape = _odd(type_.shape, random)
    return type_.with_shape([min(size, 70) for size in shape] if constant else shape)


def _rebuilt(graph, random):
    target, new = random.choice([*graph.inputs, *graph.constants, *graph.values, *graph.nodes * 4]), Graph()
    types = {value: value.type for value in graph.values}
    if target in types:
        types[target] = _odd_type(target.type, random, target.is_constant)
    twins = {value: new.input(value.name, types[value]) for value in graph.inputs}
    for value in graph.constants:
        twins[value] = new.constant(np.resize(value.data, types[value].shape), types[value].dtype, types[value].quant)
    for node in graph.nodes:
        op, operands = node.op, [twins[value] for value in node.inputs]
        if node is target and op.fields:
            field = random.choice(op.fields)
            op = op.replace(**{field: _odd(getattr(op, field), random)})
        pairs = zip(op.result_types([value.type for value in operands]), map(types.get, node.outputs), strict=True)
        results = [got.with_dtype(old.dtype, old.quant) if old.quant else got for got, old in pairs]
        twins.update(zip(node.outputs, new.add_node(op, operands, results).outputs, strict=True))
    new.outputs = map(twins.get, graph.outputs)
    new.verify()
    return new


def made_odd(graph, random):
    for _ in range(random.choice((2, 4, 8))):
        with contextlib.suppress(*_MALFORMED), np.errstate(all="ignore"):
            graph = _rebuilt(graph, random)
    return graph


def odd_file(random, path):
    """The bytes of such a file, for a backend or the host; or None if this draw gives none."""
    if not (case := random.choice(_families()).build(random.getrandbits(32))):
        return None
    backends = random.choice(([], ["xnnpack_like"], ["xnnpack_like"], ["cuda_dq", "nnpi_like"]))
    graph = made_odd(case.graph, random)
    methods = {"forward": (graph, positional_signature(graph))}
    try:
        lower_graphs(methods, {}, find_targets(backends, None), False).save(path)
    except DelegateError:
        return None
    return path.read_bytes()
