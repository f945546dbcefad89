import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1].parent.parent / "examples" / "cut_dlrm.py"


@pytest.mark.skipif(not EXAMPLE.exists(), reason="needs examples/: run it in a clone of delegate_sdk")
def test_the_recommender_runs_under_torchrun():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert dict(re.findall(r"(\d) bits: sent .* ([\d.]+)x fewer", done.stdout)) == {"8": "3.76", "4": "7.53"}
    errors = {bits: float(error) for bits, error in re.findall(r"(\d) bits: .* at most ([\d.]+),", done.stdout)}
    # The steps are 17 times as large at 4 bits; a probability that is 0.1 off would be useless.
    assert 0 < errors["8"] < 0.1 / 17 and errors["8"] < errors["4"] < 0.1
