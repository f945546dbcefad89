import sys

import pytest


@pytest.fixture(autouse=True)
def _seeded_torch():
    if torch := sys.modules.get("torch"):  # most of these tests need none
        torch.manual_seed(0)
        torch.set_num_threads(1)
