"""`make demo` when the model cannot be downloaded, through the hub's real client."""

import os
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/classify.py"


def test_the_demo_names_the_setting_that_keeps_it_offline(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, DEMO], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Unset HF_HUB_OFFLINE" in done.stderr and "--model path/to/resnet-50" in done.stderr
