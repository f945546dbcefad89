"""The page of `inspect --html`, in a real Chromium that opens local files only."""

from pathlib import Path

import numpy as np
import pytest
from support.flow_graphs import branch, scanned

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Source, TensorType
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature

from .chromium import Chromium

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data &amp; é'


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.resize(1280, 800)
    yield chromium
    assert chromium.errors == []


@pytest.fixture
def show(delegate, save, browser):
    def show(graph=None, **how):
        if graph:
            save(graph, **how)
        assert delegate("inspect", "model.dlg", "--html", "page.html").status == 0
        browser.open(Path("page.html"))
        browser.settle()

    return show


def each(browser, selector, expression):
    return browser.evaluate(f"[...document.querySelectorAll({selector!r})].map(it => {expression})")


def count(browser, selector):
    return len(each(browser, selector, "0"))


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


def test_two_thousand_nodes_are_coloured_and_searchable(show, browser):
    show(chain([f"layer_{index}" for index in range(2000)]))
    assert (count(browser, ".row"), count(browser, ".band")) == (2001, 10)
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


def test_bodies_are_drawn_inside_their_branch_or_loop(show, browser):
    show(scanned(3))
    drawn = browser.evaluate("view.nodes.map(node => [node.depth, node.op, node.sources.map(source => source.op)])")
    assert drawn[2:4] == [[0, "scan", ["constant", "input"]], [1, "row", ["scan"]]]
    assert [2, "operand", ["row"]] in drawn and [1, "end branch", ["branch", "exp", "tanh"]] in drawn
    assert drawn[-1] == [0, "end scan", ["scan", "add"]]
    assert browser.evaluate("view.nodes.every(node => node.element.offsetTop === node.top)")  # where the wires end
    assert (browser.text("#details h3"), browser.text("#legend .entry:last-child")) == ("squash", "host1 node")
    assert "pick: false" in browser.text("#details") and "once for each row" in browser.text("#counting")
    show(branch(name=HOSTILE))
    assert each(browser, ".band span", "it.textContent").count(HOSTILE) == 3 and count(browser, "img") == 0


def test_names_from_a_model_stay_text(delegate, save, browser):
    save(chain([HOSTILE, "next"], line=HOSTILE), "<b>.dlg")
    assert delegate("inspect", "<b>.dlg", "--html", "page.html").status == 0
    browser.open(Path("page.html"))
    assert (browser.text("#details h3"), browser.text("#details p.code")) == (HOSTILE, HOSTILE)
    assert browser.evaluate("[document.title, document.images.length, document.scripts.length]") == ["<b>.dlg", 0, 2]
    assert (browser.errors, len(browser.requests)) == ([], 1)
    assert HOSTILE in each(browser, ".row .name", "it.title")


def tower(blocks=60):
    """Like a language model: two steps for each block, and every block reads a value from the first step."""
    graph = Graph()
    x = table = graph.add(ops.OPS["exp"](), graph.input("x", TensorType(np.dtype("bfloat16"), (1, 9, 3, 128, 64))))
    for index in range(blocks):
        for op in ("add", "sigmoid", "tanh", "tanh"):
            with graph.deriving(f"self_attention_layer_{index}_{op}", [Source(op, "net.py:1: " + "x = f(x); " * 9)]):
                x = graph.add(ops.OPS[op](), x, *[table] * (op == "add"))
    graph.outputs = [x]
    return graph


# For each row in view: whether a dot lies on it, and how many lines pass its upper edge.
DRAWN = """(() => {
    const lines = [...document.querySelectorAll("#wires path:not(.near)")].map(path => path.getBBox());
    const dots = [...document.querySelectorAll("circle")].map(dot => dot.cy.baseVal.value);
    const { scrollTop, clientHeight } = document.querySelector("main");
    return [...document.querySelectorAll(".row")].map(row => row.offsetTop)
        .filter(top => top >= scrollTop && top < scrollTop + clientHeight)
        .map(top => [dots.includes(top + 13.5), lines.filter(box => box.y < top && top < box.y + box.height).length]);
})()"""


def test_edges_are_drawn_wherever_the_view_goes_and_never_far_from_it(show, browser):
    show(tower())
    for pixels in (300, 300, 300, 5000, -2000):
        browser.evaluate(f"document.querySelector('main').scrollTop += {pixels}")
        browser.settle()
        rows = browser.evaluate(DRAWN)
        # The chain, the table's trunk, and a branch from that into each add.
        assert len(rows) > 10 and {tuple(row) for row in rows} == {(True, 2), (True, 3)}
        assert sum(each(browser, "#wires path", "it.getTotalLength()")) < 4 * 3 * 800  # four lanes, three screens


def test_types_and_reasons_are_whole_and_what_is_cut_off_has_a_tooltip(show, browser):
    show(tower(3))
    cut = "it.scrollWidth > it.clientWidth"
    assert set(each(browser, ".row .type, .row .why", cut)) == {False}
    assert set(each(browser, ".row .why", "it.textContent")) == {"no kernel for tanh"}
    browser.click("#row-2")
    for width in (1280, 480):
        browser.resize(width, 800)
        browser.settle()
        assert set(each(browser, ".row > span, .band > span", f"{cut} ? it.title === it.textContent : null")) == {
            True,
            None,
        }
        assert browser.evaluate("document.documentElement.scrollWidth") == width
        assert max(each(browser, "#details .entry span", "it.offsetHeight")) < 45  # two lines


def test_the_summary_gives_each_cause_and_finds_its_nodes(show, browser):
    graph = chain(["first", "a", "b", "c"])
    with graph.deriving("sorted", []):
        y = graph.add(ops.Sort(1), graph.add(ops.OPS["tanh"](), graph.outputs[0]))
    graph.outputs = [y]
    show(graph)
    assert each(browser, ".cause", "it.innerText.split(/\\n+/)") == [
        ["toy", "no kernel for tanh", "2 nodes \u00b7 33.3%"],
        ["toy", "no kernel for sort", "1 node \u00b7 16.7%"],
    ]
    browser.click(".cause")
    assert each(browser, ".match .pill", "it.textContent") == ["tanh", "tanh"]


def test_the_keyboard_reaches_the_details_and_keeps_its_place(show, browser):
    def focus():
        return browser.evaluate("[document.activeElement.id, getComputedStyle(document.activeElement).outlineStyle]")

    show(tower())
    browser.press("/")
    browser.type("exp")
    for _ in range(3):
        browser.press("Tab")
    assert focus() == ["scroller", "solid"]
    browser.press("Tab")
    assert focus() == ["details", "solid"]
    for _ in range(50):  # far down the list of readers
        browser.press("Tab")
    assert browser.evaluate("document.querySelector('aside').scrollTop") > 0
    browser.press("Enter")
    assert (browser.text("#details h3"), focus()[0]) == ("self_attention_layer_48_add", "details")
    assert browser.evaluate(SELECTED_IS_IN_VIEW)


def test_the_details_start_at_their_top(show, browser):
    browser.resize(1280, 200)
    show(tower(3))
    assert each(browser, "aside", "(it.scrollTop = 100, it.scrollTop)") == [100]
    browser.press("ArrowDown")
    assert each(browser, "aside", "[it.scrollTop, it.scrollHeight > 300]") == [[0, True]]


def test_down_goes_on_from_where_the_map_or_a_step_led(show, browser):
    def scrolled():
        return browser.evaluate(
            "document.querySelector('main').scrollTop / document.querySelector('main').scrollHeight"
        )

    show(tower())
    box = browser.box("#map")
    x, y = box["x"] + 9, box["y"]
    browser.drag((x, y + 0.2 * box["height"]), (x - 300, y + 0.8 * box["height"]))  # it leaves the map
    before = scrolled()
    assert 0.7 < before < 0.8
    browser.press("ArrowDown")
    assert scrolled() == before and browser.evaluate(SELECTED_IS_IN_VIEW)
    browser.click("#steps .entry:nth-child(21)")
    browser.press("ArrowDown")
    assert browser.text("#details h3") == "self_attention_layer_10_sigmoid" and browser.evaluate(SELECTED_IS_IN_VIEW)


@pytest.mark.parametrize(
    ("query", "found"),
    [("on:T", "1 of 7"), ("on:ho", "1 of 6"), ("on:t add", "1 of 3"), ("on:gpu", "try on:toy, on:host")],
)
def test_a_place_is_found_by_the_start_of_its_name(show, browser, query, found):
    show(tower(3))
    browser.click("#search")
    browser.type(query)
    assert browser.text("#found") == found


def test_each_method_has_its_own_view_and_an_opaque_step_is_one_row(show, browser, mlp):
    same = Graph()
    same.outputs = [same.input("x", TensorType(np.dtype("float32"), (2,)))]
    graphs = {"encode": mlp(), "decode": chain(["first", "a", "b"]), "same": same}
    methods = {name: (graph, positional_signature(graph)) for name, graph in graphs.items()}
    lower_graphs(methods, {}, find_targets(["toy"], {"toy": {"opaque": True}}), False).save("model.dlg")
    show()
    assert each(browser, "option", "it.value") == list(graphs)
    assert each(browser, ".row .pill", "it.textContent") == ["input", "opaque", "tanh", "opaque"]
    browser.click("#row-1")
    assert "linear relu" in browser.text("#details") and "squash" in browser.text("#details")
    browser.click("#legend .entry:last-child")
    browser.evaluate("document.querySelector('select').focus()")
    browser.press("ArrowDown")
    assert each(browser, ".row .pill", "it.textContent") == ["input", "tanh", "opaque"]
    assert each(browser, ".band b", "it.textContent") == ["Step 3 \u00b7 host", "Step 4 \u00b7 toy"]
    assert (browser.text("#found"), browser.text("#details h3"), count(browser, "circle")) == ("1 of 1", "first", 3)
    browser.press("ArrowDown")
    assert (browser.text(".row .remark"), count(browser, ".band"), count(browser, ".cause")) == (
        "\u2192 output.0",
        0,
        0,
    )
