"""Runs ExecuTorch's own operator tests through our partitioner and through its XNNPACK one, and prints the counts.

Each outcome is added to a file as it comes, and a test that has one is not run again. Other arguments go to pytest.
"""

import argparse
import functools
import gc
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

RIGHT, NOT_DELEGATED, WRONG, FAILED, SKIPPED = OUTCOMES = (
    "right, and delegated",
    "passed, with nothing delegated or run",
    "wrong",
    "failed otherwise",
    "skipped by the suite",
)


def read(path):
    """The last record of each test."""
    return {record["test"]: record for record in map(json.loads, path.read_text().splitlines())}


class Recorder:
    """A pytest plugin."""

    def __init__(self, path, again):
        self.path, self.done = path, {test for test, record in read(path).items() if record["outcome"] not in again}

    def write(self, item, outcome, cases=(), error=""):
        record = {"test": item.nodeid, "outcome": outcome, "cases": cases, "error": error}
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_runtest_setup(self, item):
        self.write(item, FAILED, error="the process ended")

    def pytest_runtest_makereport(self, item, call):
        if call.when != "call":
            return
        cases = [case.result.name for case in item.funcargs["test_runner"]._results]
        if call.excinfo is None:
            self.write(item, RIGHT if "SUCCESS" in cases else NOT_DELEGATED, cases)
            return
        outcome = SKIPPED if call.excinfo.errisinstance(pytest.skip.Exception) else FAILED
        error = str(call.excinfo.value.__cause__ or call.excinfo.value)
        self.write(item, WRONG if "OUTPUT_MISMATCH_FAIL" in cases else outcome, cases, error[:1000])


def flow_of(name):
    from executorch.backends.test.harness import Tester
    from executorch.backends.test.harness.stages import StageType, ToEdgeTransformAndLower
    from executorch.backends.test.suite.flow import TestFlow
    from executorch.backends.test.suite.flows.xnnpack import XNNPACK_TEST_FLOW

    if name == "XNNPACK":
        return XNNPACK_TEST_FLOW
    import delegate_executorch

    delegate_executorch.register()
    stage = functools.partial(ToEdgeTransformAndLower, lambda: delegate_executorch.DelegatePartitioner([name]))
    stages = Tester.default_stage_classes() | {StageType.TO_EDGE_TRANSFORM_AND_LOWER: stage}
    return TestFlow(name, name, functools.partial(Tester, stage_classes=stages))


def run(name, path, again, arguments):
    from executorch.backends.test.suite import flow, operators, reporting

    chosen = flow_of(name)
    flow.all_flows = lambda: {chosen.name: chosen}  # the suite has no way to add one
    reporting.begin_test_session(None, seed=0)
    folder = Path(operators.__file__).parent
    settings = ["-c", "/dev/null", f"--rootdir={folder}", f"--confcutdir={folder.parent}", "-p", "no:cacheprovider"]
    quiet = ["-q", "--tb=no", "--disable-warnings", "--import-mode=importlib", "-p", "no:logging"]
    gc.freeze()  # collections would spend their time on torch's modules
    return pytest.main([str(folder), *settings, *quiet, *arguments], plugins=[Recorder(path, again)])


def report(records):
    """Returns whether one of our backends got a wrong result."""
    counts = [Counter(record["outcome"] for record in found.values()) for found in records.values()]
    print(f"| Tests | {' | '.join(records)} |\n| --- |{' ---: |' * len(counts)}")
    for outcome in OUTCOMES:
        print(f"| {outcome} | {' | '.join(str(count[outcome]) for count in counts)} |")
    any_wrong = False
    for name, found in records.items():
        for test, record in found.items():
            if record["outcome"] in (WRONG, FAILED):
                print(f"{record['outcome']}: {test}: {record['error'].strip().partition(chr(10))[0]}")
                any_wrong |= name != "XNNPACK" and record["outcome"] == WRONG
    return any_wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--backends", nargs="+", default=["xnnpack_like", "XNNPACK"], help="XNNPACK is ExecuTorch's")
    parser.add_argument("--results", type=Path, default=Path("build/executorch_suite"), help="the outcomes' folder")
    parser.add_argument("--retry", action="store_true", help="run again what was wrong or failed")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options, arguments = parser.parse_known_args()
    paths = {name: options.results / f"{name}.jsonl" for name in options.backends}
    if options.worker:
        return run(options.worker, paths[options.worker], (WRONG, FAILED) * options.retry, arguments)

    options.results.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        path.touch()
        command = [sys.executable, *sys.argv, "--worker", name]
        while True:  # a test that crashes its process counts as failed, and a new process goes on
            size, status = path.stat().st_size, subprocess.run(command).returncode
            if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                break
            if path.stat().st_size == size or status == pytest.ExitCode.INTERRUPTED:
                return f"the suite did not run to its end for {name}"
            if status > 0:
                break
            command = [word for word in command if word != "--retry"]

    return report({name: read(path) for name, path in paths.items()})


if __name__ == "__main__":
    sys.exit(main())
