import sys

import pytest


@pytest.fixture(autouse=True)
def _seeded_torch():
    # Not imported here: tests that need no torch start seconds sooner.
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        torch.set_num_threads(1)
