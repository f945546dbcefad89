"""A program as one HTML page that needs no network."""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

from delegate_sdk.format.program import Program
from delegate_sdk.tools.page.rows import rows


def render(title: str, program: Program, report: dict[str, Any]) -> str:
    """`report` is the program's explanation. Names reach the page as JSON only, and the script sets them as text."""
    variants = [(method, variant) for method in program.methods.values() for variant in method.variants]
    views = [
        {
            **summary,
            "steps": [{**report["steps"][index], "index": index, "host_nodes": []} for index in summary["steps"]],
            "nodes": rows(method, variant, report, summary),
        }
        for (method, variant), summary in zip(variants, report["variants"], strict=True)
    ]
    names = ("page.html", "page.css", "wires.js", "page.js")
    html, style, *scripts = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in names)
    script = "\n".join(scripts)
    return Template(html).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps({"title": title, "views": views}, separators=(",", ":")).replace("<", "\\u003c"),
    )
