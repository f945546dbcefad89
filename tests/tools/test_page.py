"""The page of `inspect --html`, in a real Chromium that opens local files only."""

from pathlib import Path

import numpy as np
import pytest
from chromium import Chromium

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Source, TensorType

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data &amp; é'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def chain(names, line=""):
    """Residual blocks, with every 400th node one that toy declines."""
    graph = Graph()
    values = [graph.input("x", TensorType(np.dtype("float32"), (1, 8)))]
    for index, name in enumerate(names):
        op = "tanh" if index % 400 == 0 else "add" if index % 4 == 3 else "sigmoid"
        with graph.deriving(name, [Source(name, line)]):
            values.append(graph.add(ops.OPS[op](), values[-1], *([values[-4]] if op == "add" else [])))
    graph.outputs = values[-1:]
    return graph


SELECTED_IS_IN_VIEW = """(() => {
    const row = document.querySelector(".selected").getBoundingClientRect();
    return document.elementFromPoint(row.right - 20, row.top + 5)?.closest(".selected") != null;
})()"""


def test_two_thousand_nodes_are_coloured_and_searchable(delegate, save, browser):
    save(chain([f"layer_{index}" for index in range(2000)]))
    assert delegate("inspect", "model.dlg", "--html", "page.html").status == 0
    browser.open(Path("page.html"))
    assert browser.evaluate("['.row', 'circle', 'path', '.band'].map(s => document.querySelectorAll(s).length)") == [
        2001,
        2001,
        2500,
        10,
    ]
    colours = browser.evaluate(
        "[...document.querySelectorAll('.row .pill')].map(p => getComputedStyle(p).backgroundColor)"
    )
    assert sorted(map(colours.count, set(colours))) == [1, 5, 1995]
    browser.press("/")
    browser.type("layer_1987")
    assert (browser.text("#found"), browser.text("#details h3")) == ("1 of 1", "layer_1987")
    assert browser.evaluate(SELECTED_IS_IN_VIEW)
    browser.click("#details .entry")
    assert browser.text("#details h3") == "layer_1986"
    browser.click("#legend .entry:last-child")
    browser.click("#search")
    browser.press("Enter")
    assert (browser.text("#found"), browser.text("#details h3")) == ("2 of 5", "layer_400")
    assert "no kernel for tanh" in browser.text("#details") and browser.evaluate(SELECTED_IS_IN_VIEW)
    browser.type(" nothing")
    assert browser.text("#found") == "no match"
    assert (browser.errors, browser.requests) == ([], [Path("page.html").absolute().as_uri()])


def test_names_from_a_model_stay_text(delegate, save, browser):
    save(chain([HOSTILE, "next"], line=HOSTILE), "<b>.dlg")
    assert delegate("inspect", "<b>.dlg", "--html", "page.html").status == 0
    browser.open(Path("page.html"))
    assert (browser.text("#details h3"), browser.text("#details p.code")) == (HOSTILE, HOSTILE)
    assert browser.evaluate("[document.title, document.images.length, document.scripts.length]") == ["<b>.dlg", 0, 2]
    assert (browser.errors, len(browser.requests)) == ([], 1)
