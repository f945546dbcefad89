"use strict";
// One row for each node, in running order, with the edges in lanes beside them.
// Whatever comes from the model is set with textContent or append, never as markup.
const ROW = 27, LANE = 15, MARGIN = 20, MAX_LANES_WIDTH = 240;
const HOST = "#c2570c", INPUT = "#7b8494";
const PALETTE = ["#2563eb", "#0f8577", "#7c3aed", "#be2a7b", "#4d7c0f", "#0e7490"];

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const scroller = byId("scroller"), search = byId("search");
const backends = [...new Set(data.views.flatMap((view) => view.steps.map((step) => step.backend)))].filter(Boolean);
let view, rowCount, selected, matches = [];

const colourOf = (backend) => (backend ? PALETTE[backends.indexOf(backend)] ?? INPUT : HOST);
const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
const plural = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const assignments = (sizes) => Object.entries(sizes).map(([name, size]) => `${name}=${size}`).join(", ");

function scaled(number, units) {
  let unit = 0;
  for (; number >= 999.5 && unit < units.length - 1; unit++) number /= 1000;
  return `${Number(number.toPrecision(3))} ${units[unit]}`.trim();
}
const bytes = (n) => scaled(n, ["B", "kB", "MB", "GB", "TB"]);
const operations = (n) => `${scaled(n, ["", "k", "M", "G", "T"])} ops`;
const percent = (x) => (x > 0.999 && x < 1 ? ">99.9%" : x > 0 && x < 0.001 ? "<0.1%" : `${(100 * x).toFixed(1)}%`);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS(byId("wires").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function tinted(made, colour) {
  made.style.setProperty("--colour", colour);
  return made;
}

function entry(colour, text, aside, action) {
  const made = tinted(element("button", "entry", text, element("span", "faint", aside)), colour);
  made.onclick = action;
  return made;
}

function fill(id, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) fragment.append(child);
  byId(id).replaceChildren(fragment);
}

// A result keeps its lane until its last reader, so no edge runs through a node.
function layOut() {
  const lanes = [];
  let step = -1, widest = 1;
  rowCount = 0;
  for (const node of view.nodes) Object.assign(node, { users: [], wires: [] });
  for (const node of view.nodes) for (const index of node.reads) view.nodes[index].users.push(node);
  for (const node of view.nodes) {
    if (node.step !== step) view.steps[(step = node.step)].row = rowCount++;
    node.row = rowCount++;
    node.runsOn = node.input ? "" : view.steps[step].backend ?? "host";
    node.colour = node.input ? INPUT : colourOf(view.steps[step].backend);
    const ending = node.reads.map((index) => view.nodes[index]).filter((source) => source.users.at(-1) === node);
    for (const source of ending) lanes[source.lane] = null;
    node.lane = lanes.includes(null) ? lanes.indexOf(null) : lanes.length;
    lanes[node.lane] = node.users.length ? node : null;
    widest = Math.max(widest, lanes.length);
    const tensors = [...node.results, ...node.weights].flatMap((tensor) => [tensor.name, tensor.type]);
    const reasons = node.reasons.map((declined) => declined.reason);
    node.text = [node.op, ...tensors, ...node.returns, ...node.lines, ...reasons].join("\n").toLowerCase();
  }
  return widest;
}

function drawWires(laneCount) {
  const pitch = Math.min(LANE, MAX_LANES_WIDTH / laneCount), width = 2 * MARGIN + (laneCount - 1) * pitch;
  const x = (node) => MARGIN + node.lane * pitch, y = (node) => (node.row + 0.5) * ROW;
  const paths = view.nodes.flatMap((source) => source.users.map((user) => {
    const bend = y(user) - ROW, middle = y(user) - ROW / 2;
    const d = `M${x(source)} ${y(source)}V${bend}C${x(source)} ${middle} ${x(user)} ${middle} ${x(user)} ${y(user)}`;
    const path = tinted(shape("path", { d, class: source.step === user.step ? "" : "crossing" }), source.colour);
    source.wires.push(path);
    user.wires.push(path);
    return path;
  }));
  const dots = view.nodes.map((node) =>
    tinted(shape("circle", { cx: x(node), cy: y(node), r: 5.5, class: node.input ? "input" : "" }), node.colour));
  fill("wires", [...paths, ...dots]);
  byId("wires").setAttribute("width", width);
  byId("wires").setAttribute("height", rowCount * ROW);
  byId("graph").style.setProperty("--lanes", `${width}px`);
  byId("graph").style.setProperty("--row", `${ROW}px`);
}

function band(step) {
  const work = step.share === null ? "opaque payload" : `${operations(step.arithmetic)} (${percent(step.share)})`;
  const edges = `${bytes(sum(step.inputs, "bytes"))} in, ${bytes(sum(step.outputs, "bytes"))} out`;
  const name = element("b", "", `Step ${step.index} \u00b7 ${step.backend ?? "host"}`);
  return tinted(element("div", "band", name, element("span", "faint", `${work} \u00b7 ${edges}`)), colourOf(step.backend));
}

const pill = (node) => tinted(element("span", node.input ? "pill input" : "pill", node.op), node.colour);

function drawRows() {
  const rows = [], most = view.nodes.reduce((most, node) => Math.max(most, node.work), 1);
  for (const node of view.nodes) {
    if (rows.length < node.row) rows.push(band(view.steps[node.step]));
    const work = element("div", "work");
    work.title = operations(node.work);
    work.style.width = `${(100 * node.work) / most}%`;
    const remark = node.runsOn === "host" && node.reasons.length
      ? element("span", "why", [...new Set(node.reasons.map((declined) => declined.reason))].join("; "))
      : element("span", "faint", node.returns.length ? `\u2192 ${node.returns.join(", ")}` : node.lines[0] ?? "");
    const type = element("span", "code faint", node.results.map((result) => result.type).join(", "));
    node.element = tinted(element("div", "row", pill(node), element("span", "code", node.name), type, work, remark), node.colour);
    node.element.onclick = () => select(node);
    rows.push(node.element);
  }
  fill("rows", rows);
}

function drawSummary() {
  const lowerBound = view.uncounted_steps.length && view.delegated_share < 1;
  const sizes = assignments(view.counted_at);
  byId("share").textContent = (lowerBound ? "\u2265 " : "") + percent(view.delegated_share);
  byId("caption").textContent = `of the arithmetic is delegated${sizes && `, counted at ${sizes}`}`;
  const groups = [...backends, null].map((backend) => [backend, view.steps.filter((step) => step.backend === backend)]);
  const used = groups.filter(([, steps]) => steps.length);
  fill("bar", used.map(([backend, steps]) => {
    const part = tinted(element("div", ""), colourOf(backend));
    part.style.flexGrow = 1000 * sum(steps, "share");
    return part;
  }));
  fill("legend", used.map(([backend]) => {
    const name = backend ?? "host", nodes = view.nodes.filter((node) => node.runsOn === name);
    return entry(colourOf(backend), name, plural(nodes.length, "node"), () => find((search.value = `on:${name}`)));
  }));
  fill("steps", view.steps.map((step) => entry(
    colourOf(step.backend), `${step.index} ${step.backend ?? "host"}`, step.share === null ? "opaque" : percent(step.share),
    () => { scroller.scrollTop = step.row * ROW; })));
}

function drawOverview() {
  const canvas = byId("overview"), context = canvas.getContext("2d");
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight];
  const unit = (canvas.height * ROW) / scroller.scrollHeight;
  const paint = (nodes, colour, left, width) => nodes.forEach((node) => {
    context.fillStyle = colour ?? node.colour;
    context.fillRect(left, node.row * unit, width, Math.max(unit + 0.5, 2));
  });
  paint(view.nodes, null, 6, 6);
  paint(view.nodes.filter((node) => node.runsOn === "host"), HOST, 6, 6); // last, so that a lone one shows
  paint(matches, "#eab308", 13, 5);
  moveWindow();
}

function moveWindow() {
  byId("window").style.top = `${(100 * scroller.scrollTop) / scroller.scrollHeight}%`;
  byId("window").style.height = `${(100 * scroller.clientHeight) / scroller.scrollHeight}%`;
}

function drawDetails(node) {
  const section = (title, items) => (items.length ? [element("h2", "", title), ...items] : []);
  const code = (text) => element("p", "code", text);
  const link = (other) => entry(other.colour, other.name, other.op, () => select(other));
  const tensor = (value) => element("div", "card", code(value.type),
    element("p", "faint", [value.name, bytes(value.bytes), value.quantization].filter(Boolean).join(" \u00b7 ")));
  const reason = (declined) => tinted(
    element("div", "card reason", element("b", "", declined.backend), element("p", "", declined.reason)), colourOf(declined.backend));
  const where = node.input ? "" : `${node.runsOn}, step ${view.steps[node.step].index}`;
  fill("details", [
    pill(node), element("h3", "", node.name),
    element("p", "faint", where + (node.work ? ` \u00b7 ${operations(node.work)}` : "")),
    ...section("Declined by", node.reasons.map(reason)),
    ...section("Source", node.lines.map(code)),
    ...section("Result", node.results.map(tensor)),
    ...section("Returned as", node.returns.map(code)),
    ...section("Reads", node.reads.map((index) => link(view.nodes[index]))),
    ...section("Read by", node.users.map(link)),
    ...section("Weights", node.weights.map(tensor)),
    ...section("Attributes", node.attributes.map(code)),
  ]);
}

function select(node) {
  if (!node) return;
  for (const [which, on] of [[selected, false], [node, true]]) {
    which?.element.classList.toggle("selected", on);
    which?.wires.forEach((wire) => wire.classList.toggle("near", on));
  }
  selected = node;
  const top = node.row * ROW;
  if (top < scroller.scrollTop || top + ROW > scroller.scrollTop + scroller.clientHeight) {
    scroller.scrollTop = top - scroller.clientHeight / 2;
  }
  const place = matches.indexOf(node) + 1;
  if (matches.length) byId("found").textContent = place ? `${place} of ${matches.length}` : `${matches.length} found`;
  drawDetails(node);
}

// Every word must occur; "on:NAME" asks for a backend, or the host. An exact name is shown first.
function find(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const fits = (node) => (word) => node.text.includes(word) || word === `on:${node.runsOn.toLowerCase()}`;
  for (const node of matches) node.element.classList.remove("match");
  matches = words.length ? view.nodes.filter((node) => words.every(fits(node))) : [];
  for (const node of matches) node.element.classList.add("match");
  byId("found").textContent = words.length ? "no match" : "";
  select(matches.find((node) => node.name === query.trim()) ?? matches[0]);
  drawOverview();
}

function stepThroughMatches(direction) {
  const ordered = direction > 0 ? matches : [...matches].reverse();
  select(ordered.find((node) => (node.row - selected.row) * direction > 0) ?? ordered[0]);
}

function show(index) {
  [view, selected, matches] = [data.views[index], null, []];
  drawWires(layOut());
  drawRows();
  drawSummary();
  fill("details", []);
  scroller.scrollTop = 0;
  select(view.nodes.find((node) => node.runsOn === "host") ?? view.nodes[0]);
  find(search.value);
}

document.title = byId("title").textContent = data.title;
fill("view", data.views.map((each) => element("option", "", `${each.method} ${assignments(each.sizes)}`)));
byId("view").hidden = data.views.length < 2;
byId("view").onchange = (event) => show(event.target.selectedIndex);
byId("next").onclick = () => stepThroughMatches(1);
byId("previous").onclick = () => stepThroughMatches(-1);
search.oninput = () => find(search.value);
search.onkeydown = (event) => { if (event.key === "Enter") stepThroughMatches(event.shiftKey ? -1 : 1); };
scroller.onscroll = moveWindow;
window.onresize = drawOverview;
byId("map").onpointerdown = byId("map").onpointermove = (event) => {
  const box = byId("map").getBoundingClientRect(), fraction = (event.clientY - box.top) / box.height;
  if (event.buttons) scroller.scrollTop = fraction * scroller.scrollHeight - scroller.clientHeight / 2;
};
document.onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.target.matches("input, select") || !(move || event.key === "/")) return;
  event.preventDefault();
  if (move) select(view.nodes[view.nodes.indexOf(selected) + move]);
  else search.focus();
};
show(0);
