"""A pytest plugin for a Python with no torch: `-p without_torch` skips each file and test that turns out to need it.

No list of tests is kept, so new ones are run unless they import one of these packages. Any other failure counts.
"""

import importlib.util
import re

import pytest

ABSENT = [name for name in ("torch", "torchao", "transformers", "cuda") if not importlib.util.find_spec(name)]


def skip_if_absent(report):
    if report.failed and (found := re.search(rf"No module named '({'|'.join(ABSENT)})'", report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {found[1]}: make test runs it")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_absent((yield))
