"""Where the installed package keeps what C programs need."""

from pathlib import Path

INCLUDE = Path(__file__).parents[1] / "include"
LIBRARY = Path(__file__).parents[1] / "libdelegate.so"
