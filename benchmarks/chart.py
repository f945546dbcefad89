"""Draws the ratios in latency.py's JSON as an SVG bar chart."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from latency_report import OVERHEAD, SETS, less_accurate, ratio
from turns import threads_named

# Mid-tones on no background, since an image cannot know whether its page is light or dark.
INK, COLORS = "#777d85", ("#2f81d6", "#d47616", "#2e9e5b", "#a465d8")
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 640, 180, 50, 66, 11, 8


def chart(results: dict[str, Any]) -> str:
    records = [record for record in results["records"] if record["row"] not in SETS[OVERHEAD]]
    if not records:
        raise ValueError("it has no rows but the cost of a call, which is not drawn; time some others")
    ratios = {(record["row"], record["threads"]): ratio(record) for record in records}
    rows, counts = list(dict.fromkeys(row for row, _ in ratios)), sorted({threads for _, threads in ratios})
    colors = dict(zip(counts, itertools.cycle(COLORS)))
    unit, pitch = (WIDTH - LEFT - RIGHT) / max(1, *ratios.values()), BAR * len(counts) + GAP
    bottom = TOP + pitch * len(rows)
    size = {"width": str(WIDTH), "height": str(bottom + 22), "viewBox": f"0 0 {WIDTH} {bottom + 22}"}
    style = {"font-family": "sans-serif", "font-size": "12", "fill": INK}
    svg = ElementTree.Element("svg", size | style, xmlns="http://www.w3.org/2000/svg", role="img")

    def add(tag: str, text: str | None = None, **given: str | float) -> None:
        spelled = {key.replace("_", "-"): v if isinstance(v, str) else f"{v:.1f}" for key, v in given.items()}
        ElementTree.SubElement(svg, tag, spelled).text = text

    title = "Speed over the fastest of ExecuTorch, ONNX Runtime and OpenVINO"
    add("title", title)
    add("text", title, x=4, y=16, font_size=14, font_weight="bold")
    add("text", results["machine"], x=4, y=34)
    for place, (threads, color) in enumerate(colors.items()):
        add("circle", cx=LEFT + 100 * place + 5, cy=TOP - 14, r=5, fill=color)
        add("text", threads_named(threads), x=LEFT + 100 * place + 15, y=TOP - 10)
    flagged = {record["row"] for record in records if less_accurate(record)}
    for place, row in enumerate(rows):
        add(
            "text",
            row + " *" * (row in flagged),
            x=LEFT - 8,
            y=TOP + pitch * place + (pitch - GAP) / 2 + 4,
            text_anchor="end",
        )
    for (row, threads), value in ratios.items():
        y = TOP + pitch * rows.index(row) + BAR * counts.index(threads)
        add("rect", x=LEFT, y=y, width=unit * value, height=BAR - 1, fill=colors[threads])
        add("text", f"{value:.2f}", x=LEFT + unit * max(value, 1) + 4, y=y + BAR - 2, font_size=10)  # clear of the line
    add("line", x1=LEFT + unit, x2=LEFT + unit, y1=TOP - 4, y2=bottom, stroke=INK, stroke_width=1.5)
    add("text", "1.0: the fastest peer", x=LEFT + unit, y=bottom + 14, text_anchor="middle")
    if flagged:
        add("text", "* ours is less accurate", x=4, y=bottom + 14)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="?", type=Path, default=Path("build/benchmarks/latency.json"))
    parser.add_argument("--output", type=Path, default=Path("docs/latency.svg"))
    options = parser.parse_args()
    try:
        drawn = chart(json.loads(options.json.read_text()))
    except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        parser.error(f"cannot read results from {options.json} ({error!r}); `make bench-latency` writes them")
    except ValueError as error:
        parser.error(f"cannot draw {options.json}: {error}")
    options.output.write_text(drawn, encoding="utf-8")


if __name__ == "__main__":
    main()
