#!/bin/sh
# Names what is missing before the long install starts. Usage: prerequisites.sh PYTHON
python=$1
fail() { echo "$1" >&2; exit 1; }

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
  fail "This needs Python 3.11 or later, and $python is older or missing. Name another: make PYTHON=python3.11 ..."
"$python" -c 'import ensurepip, venv' 2>/dev/null ||
  fail "$python cannot make virtual environments. On Debian or Ubuntu: apt install python3-venv"
echo '#include <stdlib.h>' | ${CC:-cc} -fsyntax-only -x c - 2>/dev/null ||
  fail "The backends need a C compiler, and ${CC:-cc} does not work. On Debian or Ubuntu: apt install gcc libc6-dev"
[ -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
  fail "The backends need the C headers of $python. On Debian or Ubuntu: apt install python3-dev"
