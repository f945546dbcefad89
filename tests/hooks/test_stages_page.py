"""Each printout on docs/stages.md is what the block before it really prints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/stages.md"
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.M | re.S)


def test_the_printouts_are_real(tmp_path, monkeypatch, capsys):
    pytest.importorskip("delegate_nnpi_like")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    page = PAGE.read_text()
    blocks, script, names = BLOCK.findall(page), tmp_path / "stages.py", {"__name__": "stages"}
    assert sum(bool(shown) for *_, shown in blocks) == page.count("```text") > 0
    script.write_text(blocks[0][1])  # for the source line that `inspect` quotes
    for language, code, shown in blocks:
        if language == "python":
            exec(compile(code, script, "exec"), names)
            printed = capsys.readouterr().out
        else:
            printed = subprocess.run(["sh", "-ec", code], stdout=subprocess.PIPE, text=True, check=True).stdout
        assert printed == shown, f"docs/stages.md must show this after\n{code}\n{printed}"
