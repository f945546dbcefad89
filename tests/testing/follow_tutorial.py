"""Follows docs/tutorial.md to the letter, with pip installing into a scratch folder. Run by `make tutorial`."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:^`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```$", re.M | re.S)


def test_the_tutorial_works(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    site = str(tmp_path / "site")
    pip = {"TARGET": site, "UPGRADE": "1", "NO_DEPS": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0"}  # 0 means none
    environment = os.environ | {"PATH": path, "PYTHONPATH": site} | {f"PIP_{name}": pip[name] for name in pip}
    printed = []
    for name, language, code in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if name:
            (tmp_path / name).write_text(code)
            continue
        assert language == "sh", f"this block would never run:\n{code}"
        done = subprocess.run(["bash", "-ec", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        printed.append(done.stdout)
    assert re.search(r"^toy\b.*0\.1\.0", printed[0], re.M) and "1 passed" in printed[0]
    assert "no kernel for tanh" in printed[-1]
