"""Runs PyTorch's operator samples through export, lower, save, load and run. See docs/operators.md.

Each sample is exported once, and judged in each mode: "host" lowers with no backend and runs from Python, and "c"
lowers strictly to xnnpack_like and runs in the C runtime.
"""

import argparse
import collections
import contextlib
import json
import logging
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from support.helpers import reload, to_numpy
from torch.utils import _pytree as pytree

import delegate_sdk
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.testing.c_runtime import CSession

from .distributions import assert_same_distribution
from .op_samples import OPERATORS, Call, Case, prepare, redrawn, samples

# (relative, absolute) for each result's dtype; integers and bools must be equal.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-4),
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (5e-2, 5e-2),
}
# Their elements are undefined, so only shapes and dtypes are compared.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# The results that hold singular vectors or eigenvectors.
BASES = {"svd": (0, 2), "linalg.svd": (0, 2), "linalg.eigh": (1,)}
# Random factorizations, whose vectors may have either sign: their singular values and their product are compared.
LOW_RANK = {"svd_lowrank", "pca_lowrank"}
# Of equal elements, they may give any one's index.
TIED = {"topk", "kthvalue", "median", "nanmedian", "mode"}
COUNTED = ("right", "refused", "wrong")
# A random sample is called often enough to draw this many elements, within these bounds.
DRAWN_ELEMENTS, CALLS = 1 << 18, (64, 256)


def invariants(basis, rank):
    """The first `rank` columns are defined up to sign; of any others, only that they complete an orthonormal basis."""
    return np.append(np.abs(basis[..., :rank]), basis.mT @ basis)


def points_at(indices, values, x):
    for axis in range(x.ndim):
        chosen = indices if indices.ndim == x.ndim else np.expand_dims(indices, axis)
        with contextlib.suppress(IndexError, ValueError):
            found = np.take_along_axis(x, chosen, axis).reshape(values.shape)
            if np.array_equal(found, values) and np.diff(np.sort(chosen, axis), axis=axis).all():
                return True
    return False


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def compare_draws(name, run, case, inputs):
    """Each result has PyTorch's type, and over many calls the range and distribution of PyTorch's on `inputs`."""
    leaves = pytree.tree_leaves(case.expected)
    count = int(np.clip(DRAWN_ELEMENTS // max(sum(x.numel() for x in leaves), 1), *CALLS))
    ours = [pytree.tree_leaves(run(case.inputs)) for _ in range(count)]
    theirs = redrawn(case.exported, inputs, count)
    theirs = [[x.to(like.dtype) for x, like in zip(results, leaves, strict=True)] for results in theirs]
    ours = [np.stack(results) for results in zip(*ours, strict=True)]
    theirs = [np.stack([*map(to_numpy, results)]) for results in zip(*theirs, strict=True)]
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs], "the types differ"
    if name in LOW_RANK:
        ours, theirs = ([s, u * s[..., None, :] @ v.mT] for u, s, v in (ours, theirs))
    for mine, others, expected in zip(ours, theirs, leaves, strict=False):
        assert_same_distribution(mine, others, TOLERANCES.get(expected.dtype.to_real(), (0,))[0])


def compare(name, got, want, inputs):
    ours, theirs = pytree.tree_leaves(got), pytree.tree_leaves(want)
    assert len(ours) == len(theirs), "the numbers of results differ"
    for position, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        if not torch.is_tensor(expected):
            assert mine == expected, f"{mine} is not {expected}"
            continue
        # A result is no more precise than the least precise float on its way.
        floats = [x.dtype.to_real() for x in (expected, *inputs) if is_inexact(x)] if is_inexact(expected) else []
        tolerance = max((TOLERANCES[dtype] for dtype in floats), default=None)
        expected = to_numpy(expected)
        assert (mine.dtype, mine.shape) == (expected.dtype, expected.shape), f"{mine.dtype}{mine.shape} is the type"
        if name in UNINITIALIZED:
            continue
        if name in TIED and position == 1 and not np.array_equal(mine, expected):
            assert points_at(mine, ours[0], to_numpy(inputs[0])), "the indices do not point at the values"
            continue
        if tolerance is None:
            np.testing.assert_array_equal(mine, expected)
            continue
        pair = [x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (mine, expected)]
        if position in BASES.get(name, ()) and mine.size:
            rank, in_rows = min(inputs[0].shape[-2:]), (name, position) == ("linalg.svd", 2)
            pair = [invariants(x.mT if in_rows else x, rank) for x in pair]
        np.testing.assert_allclose(*pair, *tolerance)


def widened(inputs):
    return [x.double() if x.dtype == torch.float32 else x for x in inputs]


def in_float64(name, sample, case):
    """PyTorch's answer on the same float32 inputs, without its own rounding along the way."""
    results = Call(OPERATORS[name], sample)(*widened(case.inputs))
    return pytree.tree_map(lambda x, like: x.to(like.dtype) if torch.is_tensor(x) else x, results, case.expected)


@contextlib.contextmanager
def on_host(program):
    with reload(program) as session:
        yield lambda inputs: session.run(*(x.clone() for x in inputs))


def result_leaves(tree, arrays):
    """The C runtime gives only arrays; the method's signature has the constants among them."""
    if tree.kind in ("tensor", "complex", "number", "constant"):
        return [tree.value if tree.kind == "constant" else next(arrays)]
    return [leaf for child in tree.children for leaf in result_leaves(child, arrays)]


@contextlib.contextmanager
def from_c(program):
    result = program.methods["forward"].signature.result
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.dlg")
        with CSession(Path(folder) / "model.dlg", [find_plugin("xnnpack_like").backend.library], threads=1) as session:
            yield lambda inputs: result_leaves(
                result, iter(session.run(*(np.array(to_numpy(x), order="C") for x in inputs)))
            )


# mode: (its backends, how it opens a program, the least share that must be right)
MODES = {"host": ([], on_host, 0.98), "c": (["xnnpack_like"], from_c, 0.86)}


def either(check, check_in_float64):
    """Where PyTorch's own rounding fails the first check, the second decides."""
    try:
        check()
    except AssertionError:
        with contextlib.suppress(AssertionError, RuntimeError):
            check_in_float64()
            return "right", "float64"
        raise
    return "right", ""


def judge(name, sample, case, mode="host"):
    """(verdict, detail). Anything but PyTorch's answer, or an UnsupportedError from `lower`, is wrong."""
    if not isinstance(case, Case):
        return case, ""
    backends, opened, _ = MODES[mode]
    try:
        try:
            with warnings.catch_warnings(action="ignore"):  # of dropout
                program = delegate_sdk.lower(case.exported, backends, strict=bool(backends))
        except delegate_sdk.UnsupportedError as error:
            return "refused", str(error)
        with opened(program) as run:
            if case.is_random:
                return either(
                    lambda: compare_draws(name, run, case, case.inputs),
                    lambda: compare_draws(name, run, case, widened(case.inputs)),
                )
            got = run(case.inputs)
        return either(
            lambda: compare(name, got, case.expected, case.inputs),
            lambda: compare(name, got, in_float64(name, sample, case), case.inputs),
        )
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"


def sweep(name, dtype, cap, modes, done):
    """A record for each sample of one op in each mode, but for the (sample, mode) pairs that are `done`."""
    records = []
    for number, sample in samples(name, getattr(torch, dtype), cap):
        records += [done[number, mode] for mode in modes if (number, mode) in done]
        left = [mode for mode in modes if (number, mode) not in done]
        case = prepare(name, sample) if left else None
        for mode in left:
            verdict, detail = judge(name, sample, case, mode)
            key = {"op": name, "dtype": dtype, "sample": number, "mode": mode}
            records.append({**key, "verdict": verdict, "detail": detail})
    return records


def report(mode, records):
    """Prints one mode's tally, and returns whether it meets its goal with none wrong."""
    tally = collections.Counter(record["verdict"] for record in records)
    for verdict in COUNTED[1:]:
        names = collections.Counter(record["op"] for record in records if record["verdict"] == verdict)
        print(f"{mode}, {verdict}: {', '.join(f'{name} {count}' for name, count in names.most_common()) or 'none'}\n")
    print(f"{mode}, right only against float64:", [record["op"] for record in records if record["detail"] == "float64"])
    counted = sum(tally[verdict] for verdict in COUNTED)
    print(f"{dict(tally)}\n{mode}: {tally['right']} of {counted} are right ({tally['right'] / max(counted, 1):.2%})\n")
    return not tally["wrong"] and tally["right"] >= MODES[mode][2] * counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="op_db names; by default, all")
    parser.add_argument("--dtypes", default="float32", help="separated by commas")
    parser.add_argument("--modes", default=",".join(MODES), help="separated by commas; by default, %(default)s")
    parser.add_argument("--cap", type=int, help="at most this many samples for each op and dtype")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the ops")
    parser.add_argument("--log", type=Path, default=Path("build/op_sweep.jsonl"), help="one line for each verdict")
    parser.add_argument("--resume", action="store_true", help="keep the log's verdicts, except the wrong ones")
    arguments = parser.parse_args()
    modes = arguments.modes.split(",")
    if unknown := set(arguments.ops) - OPERATORS.keys():
        parser.error(f"op_db has no {', '.join(sorted(unknown))}")
    if not set(modes) <= MODES.keys():
        parser.error(f"the modes are {' and '.join(MODES)}")
    logging.disable(logging.CRITICAL)  # export logs a traceback for each sample that it cannot trace
    torch.set_num_threads(1)
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    # What follows the last newline was cut off by an interruption.
    lines = arguments.log.read_text().split("\n")[:-1] if arguments.resume and arguments.log.exists() else []
    kept = [record for record in map(json.loads, lines) if record["verdict"] != "wrong"]
    done = collections.defaultdict(dict)
    for record in kept:
        done[record["op"], record["dtype"]][record["sample"], record["mode"]] = record
    keys = [(name, dtype) for dtype in arguments.dtypes.split(",") for name in arguments.ops or OPERATORS]
    records = []
    with (
        arguments.log.open("w") as log,
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool,
    ):
        print(*(json.dumps(record) + "\n" for record in kept), sep="", end="", file=log, flush=True)
        tasks = [pool.submit(sweep, *key, arguments.cap, modes, done[key]) for key in keys]
        try:
            for key, task in zip(keys, tasks, strict=True):
                records += task.result()
                new = [record for record in task.result() if (record["sample"], record["mode"]) not in done[key]]
                print(*(json.dumps(record) + "\n" for record in new), sep="", end="", file=log, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    verdicts = [report(mode, [record for record in records if record["mode"] == mode]) for mode in modes]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
