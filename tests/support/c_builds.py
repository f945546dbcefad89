"""xnnpack_like's test builds, which link the C runtime too: under sanitizers, or for another CPU."""

import runpy
from operator import itemgetter
from pathlib import Path

ROOT = Path(__file__).parents[2]
_builds = runpy.run_path(str(ROOT / "plugins" / "xnnpack_like" / "tests" / "c_builds.py"))
PLUGIN, RUNTIME, program, require, target = itemgetter("PLUGIN", "RUNTIME", "program", "require", "target")(_builds)
