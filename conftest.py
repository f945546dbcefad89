import sys
from collections import Counter

import pytest


@pytest.fixture(autouse=True)
def _seeded_torch():
    # Not imported here: tests that need no torch start seconds sooner.
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        torch.set_num_threads(1)


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, where -rs gives one for each place. A reason says how to enable its tests."""
    reasons = Counter(r.longrepr[2].removeprefix("Skipped: ") for r in terminalreporter.stats.get("skipped", ()))
    if reasons:
        terminalreporter.section("skipped, and how to enable it")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} {reason}")
