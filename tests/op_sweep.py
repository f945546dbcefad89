"""Runs PyTorch's operator samples through export, lower, save, load and run. See docs/operators.md."""

import argparse
import collections
import contextlib
import json
import logging
import sys
from pathlib import Path

import numpy as np
import torch
from helpers import reload, to_numpy
from op_samples import OPERATORS, Call, Case, prepare, samples
from torch.utils import _pytree as pytree

import delegate_sdk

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
# Of equal elements, they may give any one's index.
TIED = {"topk", "kthvalue", "median", "nanmedian", "mode"}
COUNTED = ("right", "refused", "wrong")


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


def compare(name, got, want, inputs):
    ours, theirs = pytree.tree_leaves(got), pytree.tree_leaves(want)
    assert len(ours) == len(theirs), "the numbers of results differ"
    for position, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        if not torch.is_tensor(expected):
            assert mine == expected, f"{mine} is not {expected}"
            continue
        # A result is no more precise than the least precise float on its way.
        floats = [x.dtype for x in (expected, *inputs) if x.is_floating_point()] if expected.is_floating_point() else []
        tolerance = max((TOLERANCES[dtype] for dtype in floats), default=None)
        expected = to_numpy(expected.resolve_neg())
        assert (mine.dtype, mine.shape) == (expected.dtype, expected.shape), f"{mine.dtype}{mine.shape} is the type"
        if name in UNINITIALIZED:
            continue
        if name in TIED and position == 1 and not np.array_equal(mine, expected):
            assert points_at(mine, ours[0], to_numpy(inputs[0])), "the indices do not point at the values"
            continue
        if tolerance is None:
            np.testing.assert_array_equal(mine, expected)
            continue
        pair = [x.astype(np.float64) for x in (mine, expected)]
        if position in BASES.get(name, ()) and mine.size:
            rank, in_rows = min(inputs[0].shape[-2:]), (name, position) == ("linalg.svd", 2)
            pair = [invariants(x.mT if in_rows else x, rank) for x in pair]
        np.testing.assert_allclose(*pair, *tolerance)


def in_float64(name, sample, case):
    """PyTorch's answer on the same float32 inputs, without its own rounding along the way."""
    results = Call(OPERATORS[name], sample)(*(x.double() if x.dtype == torch.float32 else x for x in case.inputs))
    return pytree.tree_map(lambda x, like: x.to(like.dtype) if torch.is_tensor(x) else x, results, case.expected)


def judge(name, sample, case):
    """(verdict, detail). Anything but PyTorch's answer, or an UnsupportedError from `lower`, is wrong."""
    if not isinstance(case, Case):
        return case, ""
    try:
        try:
            program = delegate_sdk.lower(case.exported)
        except delegate_sdk.UnsupportedError as error:
            return "refused", str(error)
        got = reload(program).run(*(x.clone() for x in case.inputs))
        try:
            compare(name, got, case.expected, case.inputs)
        except AssertionError:
            with contextlib.suppress(AssertionError, RuntimeError):
                compare(name, got, in_float64(name, sample, case), case.inputs)
                return "right", "float64"
            raise
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "right", ""


def report(records):
    """Prints the tally, and returns whether it meets the goal: at least 95% right, and none wrong."""
    tally = collections.Counter(record["verdict"] for record in records)
    for verdict in COUNTED[1:]:
        names = collections.Counter(record["op"] for record in records if record["verdict"] == verdict)
        print(f"{verdict}: {', '.join(f'{name} {count}' for name, count in names.most_common()) or 'none'}\n")
    print("right only against float64:", [record["op"] for record in records if record["detail"] == "float64"])
    counted = sum(tally[verdict] for verdict in COUNTED)
    print(f"{dict(tally)}\n{tally['right']} of {counted} are right ({tally['right'] / max(counted, 1):.2%})")
    return not tally["wrong"] and tally["right"] >= 0.95 * counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="op_db names; by default, all")
    parser.add_argument("--dtypes", default="float32", help="separated by commas")
    parser.add_argument("--cap", type=int, help="at most this many samples for each op and dtype")
    parser.add_argument("--log", type=Path, default=Path("build/op_sweep.jsonl"), help="one line for each sample")
    parser.add_argument("--resume", action="store_true", help="keep the log's verdicts, except the wrong ones")
    arguments = parser.parse_args()
    if unknown := set(arguments.ops) - OPERATORS.keys():
        parser.error(f"op_db has no {', '.join(sorted(unknown))}")
    logging.disable(logging.CRITICAL)  # export logs a traceback for each sample that it cannot trace
    torch.set_num_threads(1)
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    # What follows the last newline was cut off by an interruption.
    lines = arguments.log.read_text().split("\n")[:-1] if arguments.resume and arguments.log.exists() else []
    done = {(r["op"], r["dtype"], r["sample"]): r for r in map(json.loads, lines) if r["verdict"] != "wrong"}
    records = []
    with arguments.log.open("w") as log:
        log.writelines(json.dumps(record) + "\n" for record in done.values())
        for dtype in arguments.dtypes.split(","):
            for name in arguments.ops or OPERATORS:
                for number, sample in samples(name, getattr(torch, dtype), arguments.cap):
                    if (record := done.get((name, dtype, number))) is None:
                        verdict, detail = judge(name, sample, prepare(name, sample))
                        record = {"op": name, "dtype": dtype, "sample": number, "verdict": verdict, "detail": detail}
                        print(json.dumps(record), file=log, flush=True)
                    records.append(record)
    return 0 if report(records) else 1


if __name__ == "__main__":
    sys.exit(main())
