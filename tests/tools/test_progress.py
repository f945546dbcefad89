import os
import pty
import select
import sys

from delegate_sdk import progress


def test_a_terminal_hears_of_work_that_takes_a_while(monkeypatch):
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, open(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
        with progress.stage("quick work"):
            pass
        monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
        with progress.stage("slow work"):
            assert select.select([screen], [], [], 60)[0]
            assert os.read(reader, 100).startswith(b"slow work")
