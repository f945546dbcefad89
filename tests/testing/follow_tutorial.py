"""Follows docs/tutorial.md to the letter, with pip installing into a scratch folder. Run by `make tutorial`."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A block after "`FILE`:" is written there, or applied if it is a diff. One after "From `FILE`:" quotes it.
# Any other is run.
BLOCK = re.compile(r"(?:^(From )?`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```$", re.M | re.S)


def patched(text, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != left_out) for left_out in "+-")
    assert text.count(old) == 1, f"this diff does not apply:\n{diff}"
    return text.replace(old, new)


def test_the_tutorial_works(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    site = str(tmp_path / "site")
    pip = {"TARGET": site, "UPGRADE": "1", "NO_DEPS": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0"}  # 0 means none
    environment = os.environ | {"PATH": path, "PYTHONPATH": site} | {f"PIP_{name}": pip[name] for name in pip}
    printed = []
    for quotes, name, language, code in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if quotes:
            assert code in (tmp_path / name).read_text()
        elif language == "diff":
            (tmp_path / name).write_text(patched((tmp_path / name).read_text(), code))
        elif name:
            (tmp_path / name).write_text(code)
        else:
            assert language == "sh", f"this block would never run:\n{code}"
            done = subprocess.run(["bash", "-ec", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
            printed.append(done.stdout)
    started, verified, inspected, from_c, rebuilt = printed
    assert re.search(r"^toy\b.*0\.1\.0", started, re.M) and "1 passed" in started and "1 passed" in verified
    assert "no kernel for tanh" in inspected and "It does not run from C" in inspected
    assert re.search(r"\btoy\b.*linear x2, relu", from_c)
    assert "output tanh: float32[3, 4]" in from_c and "output tanh: float32[3, 4]" in rebuilt
