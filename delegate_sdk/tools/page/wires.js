"use strict";
// Where each row lies, and the edges, which run in lanes beside the rows.
const ROW = 27, REASON = 17, LANE = 15, MARGIN = 20, MAX_LANES_WIDTH = 240;
let drawn = { top: 0, bottom: 0 };

// A result keeps its lane until its last reader, so no edge runs through a node.
function layOut() {
  const lanes = [];
  let top = 0;
  for (const node of view.nodes) {
    for (const band of node.bands) {
      if ("step" in band) view.steps[band.step].top = top;
      top += ROW;
    }
    Object.assign(node, { top, y: top + ROW / 2, height: ROW + REASON * node.why.length });
    top += node.height;
    for (const source of node.sources) if (source.users.at(-1) === node) lanes[source.lane] = null;
    node.lane = lanes.includes(null) ? lanes.indexOf(null) : lanes.length;
    lanes[node.lane] = node.users.length ? node : null;
  }
  view.lanes = Math.max(lanes.length, 1);
}

function shape(tag, colour, attributes) {
  const made = document.createElementNS(byId("wires").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return tinted(made, colour);
}

// Only near the view, and one trunk for all of a result's readers: a browser works out every dash of a line,
// in view or not, and a language model's edges are millions of pixels long.
function drawWires() {
  const { scrollTop, clientHeight, clientWidth } = scroller;
  const { top, bottom } = (drawn = { top: scrollTop - clientHeight, bottom: scrollTop + 2 * clientHeight });
  const pitch = Math.min(LANE, Math.min(MAX_LANES_WIDTH, clientWidth / 5) / view.lanes);
  const x = (node) => MARGIN + node.lane * pitch, isNear = (node) => node.y >= top && node.y - ROW <= bottom;
  const paths = [];

  function connect(source, users, emphasis) {
    const add = (d, start, crossing) => paths.push(shape("path", source.colour,
      { d, class: `${crossing ? "crossing" : ""} ${emphasis}`, "stroke-dashoffset": start })); // dashes stay put
    const inside = users.findLast((user) => user.step === source.step);
    const [leaves, ends] = [inside, users.at(-1)].map((user) => (user ? user.y - ROW : source.y));
    for (const [from, to, crossing] of [[source.y, leaves, false], [leaves, ends, true]]) {
      const [start, end] = [Math.max(from, top), Math.min(to, bottom)];
      if (start < end) add(`M${x(source)} ${start}V${end}`, start, crossing);
    }
    for (const user of users.filter(isNear)) {
      const bend = user.y - ROW, middle = user.y - ROW / 2;
      add(`M${x(source)} ${bend}C${x(source)} ${middle} ${x(user)} ${middle} ${x(user)} ${user.y}`, bend, user.step !== source.step);
    }
  }

  for (const node of view.nodes) connect(node, node.users, node === selected ? "near" : "");
  for (const source of selected?.sources ?? []) connect(source, [selected], "near");
  const dots = view.nodes.filter(isNear).map((node) =>
    shape("circle", node.colour, { cx: x(node), cy: node.y, r: 5.5, class: node.input ? "input" : "" }));
  fill("wires", [...paths, ...dots]);
  const width = `${2 * MARGIN + (view.lanes - 1) * pitch}px`;
  if (byId("graph").style.getPropertyValue("--lanes") !== width) byId("graph").style.setProperty("--lanes", width);
}

function keepWiresInView() {
  const spare = scroller.clientHeight / 2; // so that they are there before the rows scroll in
  if (scroller.scrollTop - spare < drawn.top || scroller.scrollTop + 3 * spare > drawn.bottom) drawWires();
}
