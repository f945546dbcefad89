"""Asks the `delegate` command."""

import json
import subprocess
import sys
from importlib.metadata import entry_points
from typing import Any

from delegate_sdk import DelegateError


def ask(command: str, *arguments: str, error: type[DelegateError]) -> Any:
    # This interpreter's: the script on PATH may belong to another environment, with other backends.
    script = entry_points(group="console_scripts")["delegate"]
    program = f"import sys, {script.module} as script; sys.exit(script.{script.attr}())"
    words = [sys.executable, "-P", "-c", program, command, "--json", *arguments]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise error(done.stderr.strip().removeprefix("delegate: "))
    return json.loads(done.stdout)
