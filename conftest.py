import signal
import sys

import pytest

# A shell's background job ignores Ctrl-C, and a test that sends one to stop a loop would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded_torch():
    # Not imported here: tests that need no torch start seconds sooner.
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        torch.set_num_threads(1)
