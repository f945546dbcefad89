// One row for each node, in running order, with a summary and the selected node's details.
// Whatever comes from the model is set with textContent or append, never as markup.
const HOST = "#c2570c", INPUT = "#7b8494", CONTROL = "#5b6678";
const PALETTE = ["#2563eb", "#0f8577", "#7c3aed", "#be2a7b", "#4d7c0f", "#0e7490"];

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const scroller = byId("scroller"), search = byId("search");
const backends = [...new Set(data.views.flatMap((view) => view.steps.map((step) => step.backend)))].filter(Boolean);
let view, selected, matches = [];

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

function tinted(made, colour) {
  made.style.setProperty("--colour", colour);
  return made;
}

// The tooltip has what a narrow column cuts off.
const cell = (className, text) => Object.assign(element("span", className, text), { title: text });
const section = (title, items) => (items.length ? [element("h2", "", title), ...items] : []);
const reason = (declined) => tinted(
  element("div", "card reason", element("b", "", declined.backend), element("p", "", declined.reason)), colourOf(declined.backend));

function entry(colour, text, aside, action) {
  const made = tinted(element("button", "entry", element("span", "", text), element("span", "faint", aside)), colour);
  made.onclick = action;
  return made;
}

function fill(id, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) fragment.append(child);
  byId(id).replaceChildren(fragment);
}

function annotate() {
  const causes = new Map(view.causes.flatMap((cause, index) => cause.nodes.map((name) => [name, index + 1])));
  for (const node of view.nodes) {
    Object.assign(node, { sources: node.reads.map((index) => view.nodes[index]), users: [] });
    for (const source of node.sources) source.users.push(node);
    const backend = view.steps[node.step]?.backend, computes = !node.input && !node.control, onHost = computes && !backend;
    node.runsOn = computes ? backend ?? "host" : "";
    node.colour = node.input ? INPUT : node.control ? CONTROL : colourOf(backend);
    node.cause = onHost ? causes.get(node.name) : undefined;
    const tensors = [...node.results, ...node.weights].flatMap((tensor) => [tensor.name, tensor.type]);
    const reasons = node.reasons.map((declined) => declined.reason);
    node.why = onHost ? [...new Set(reasons)] : [];
    node.short ??= node.name;
    node.type = node.results.map((result) => result.type).join(", ");
    node.text = [node.op, node.name, ...tensors, ...node.returns, ...node.lines, ...reasons].join("\n").toLowerCase();
  }
}

// Bodies are indented, with a rail for each one that holds the row.
function nest(made, depth) {
  if (!depth) return made;
  made.classList.add("nested");
  made.style.setProperty("--depth", Math.min(depth, 8));
  return made;
}

function band({ step: index, title, note }) {
  if (title) return tinted(element("div", "band", element("b", "", title), cell("faint", note)), CONTROL);
  const step = view.steps[index];
  const work = step.share === null ? "opaque payload" : `${operations(step.arithmetic)} (${percent(step.share)})`;
  const edges = `${bytes(sum(step.inputs, "bytes"))} in, ${bytes(sum(step.outputs, "bytes"))} out`;
  const repeats = step.repeats === 1 ? "" : ` over ${step.repeats} runs`;
  const name = element("b", "", `Step ${step.index} \u00b7 ${step.backend ?? "host"}`);
  return tinted(element("div", "band", name, cell("faint", `${work}${repeats} \u00b7 ${edges}`)), colourOf(step.backend));
}

const pill = (node) => tinted(cell(node.input ? "pill input" : "pill", node.op), node.colour);

function sizeColumns() {
  // Characters enough for that share of the rows: one long name must not take the room of every other column.
  for (const [key, share, most] of [["op", 1, 16], ["short", 0.95, 32], ["type", 1, 36]]) {
    const lengths = view.nodes.map((node) => node[key].length).sort((a, b) => a - b);
    const needed = lengths[Math.ceil(share * (lengths.length - 1))] ?? 0;
    byId("graph").style.setProperty(`--${key}`, `${Math.min(needed, most) + 0.5}ch`);
  }
}

function drawRows() {
  const rows = [], most = view.nodes.reduce((most, node) => Math.max(most, node.work), 1);
  view.nodes.forEach((node, index) => {
    for (const each of node.bands) rows.push(nest(band(each), each.depth));
    const work = element("div", "work");
    work.title = operations(node.work);
    work.style.width = `${(100 * node.work) / most}%`;
    const remark = node.returns.length ? `\u2192 ${node.returns.join(", ")}` : node.lines[0] ?? "";
    const cells = [pill(node), cell("name", node.short), cell("type faint", node.type), work, cell("remark faint", remark)];
    node.element = tinted(element("div", "row", ...cells, ...node.why.map((reason) => cell("why", reason))), node.colour);
    Object.assign(node.element, { id: `row-${index}`, role: "option", onclick: () => select(node) });
    node.element.style.height = `${node.height}px`;
    rows.push(nest(node.element, node.depth));
  });
  fill("rows", rows);
  sizeColumns();
}

function drawSummary() {
  const lowerBound = view.uncounted_steps.length && view.delegated_share < 1;
  const sizes = assignments(view.counted_at);
  byId("share").textContent = (lowerBound ? "\u2265 " : "") + percent(view.delegated_share);
  byId("caption").textContent = `of the arithmetic is delegated${sizes && `, counted at ${sizes}`}`;
  const origins = view.other_sizes.map((size) => `${size.name} follows from ${size.origin}. It is counted at ${size.counted_at}.`);
  fill("counting", section("How it is counted", [...view.counting, ...origins].map((text) => element("p", "card faint", text))));
  const groups = [...backends, null].map((backend) => [backend, view.steps.filter((step) => step.backend === backend)]);
  const used = groups.filter(([, steps]) => steps.length);
  fill("bar", used.map(([backend, steps]) => {
    const part = tinted(element("div", ""), colourOf(backend));
    part.style.flexGrow = 1000 * sum(steps, "share");
    return part;
  }));
  fill("legend", used.map(([backend]) => {
    const name = backend ?? "host", nodes = view.nodes.filter((node) => node.runsOn === name);
    return entry(colourOf(backend), name, plural(nodes.length, "node"), () => searchFor(`on:${name}`));
  }));
  fill("causes", section("Why on the host", view.causes.map((cause, index) => {
    const extent = `${plural(cause.nodes.length, "node")} \u00b7 ${percent(cause.arithmetic / Math.max(view.arithmetic, 1))}`;
    const reasons = cause.reasons.length ? cause.reasons.map(reason) : ["No backend gave a reason"];
    const made = element("button", "cause", ...reasons, element("p", "faint", extent));
    made.onclick = () => searchFor(`cause:${index + 1}`);
    return made;
  })));
  fill("steps", view.steps.map((step, index) => entry(
    colourOf(step.backend), `${"\u2502 ".repeat(step.within.length)}${step.index} ${step.backend ?? "host"}`,
    step.share === null ? "opaque" : percent(step.share),
    () => {
      scroller.scrollTop = step.top;
      select(view.nodes.find((node) => node.step === index));
    })));
}

function drawOverview() {
  const canvas = byId("overview"), context = canvas.getContext("2d");
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight];
  const unit = canvas.height / scroller.scrollHeight;
  const paint = (nodes, colour, left, width) => nodes.forEach((node) => {
    context.fillStyle = colour ?? node.colour;
    context.fillRect(left, node.top * unit, width, Math.max(node.height * unit + 0.5, 2));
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
  const code = (text) => element("p", "code", text);
  const link = (other) => entry(other.colour, other.name, other.op, () => select(other));
  const tensor = (value) => element("div", "card", code(value.type),
    element("p", "faint", [value.name, bytes(value.bytes), value.quantization].filter(Boolean).join(" \u00b7 ")));
  const step = node.runsOn && view.steps[node.step], where = step ? `${node.runsOn}, step ${step.index}` : "";
  const details = byId("details");
  if (details.contains(document.activeElement)) details.focus(); // the link that has the focus is about to go
  details.scrollTop = 0;
  fill("details", [
    pill(node), element("h3", "", node.name),
    element("p", "faint", where + (node.work ? ` \u00b7 ${operations(node.work)}` : "")),
    ...section("Inside", (step ? step.within : []).map(code)),
    ...section("Declined by", node.reasons.map(reason)),
    ...section("Source", node.lines.map(code)),
    ...section("Result", node.results.map(tensor)),
    ...section("Returned as", node.returns.map(code)),
    ...section("Reads", node.sources.map(link)),
    ...section("Read by", node.users.map(link)),
    ...section("Weights", node.weights.map(tensor)),
    ...section("Attributes", node.attributes.map(code)),
  ]);
}

const isInView = (node) => node.top >= scroller.scrollTop && node.top + node.height <= scroller.scrollTop + scroller.clientHeight + 1;

function select(node) {
  if (!node) return;
  for (const [which, on] of [[selected, false], [node, true]]) {
    which?.element.classList.toggle("selected", on);
    which?.element.setAttribute("aria-selected", on);
  }
  selected = node;
  scroller.setAttribute("aria-activedescendant", node.element.id);
  if (!isInView(node)) scroller.scrollTop = node.top - scroller.clientHeight / 2;
  drawWires();
  const place = matches.indexOf(node) + 1;
  if (matches.length) byId("found").textContent = place ? `${place} of ${matches.length}` : `${matches.length} found`;
  drawDetails(node);
}

// If the selected node was scrolled away, from the edge of the view.
function move(direction) {
  const shown = view.nodes.filter(isInView);
  const next = view.nodes[view.nodes.indexOf(selected) + direction];
  select(shown.includes(selected) || !shown.length ? next : shown.at(direction > 0 ? 0 : -1));
}

const places = () => [...new Set(view.nodes.map((node) => node.runsOn.toLowerCase()))].filter(Boolean);
function placesLike(start) {
  return places().includes(start) ? [start] : places().filter((place) => place.startsWith(start));
}

// "on:NAME" asks for a backend or the host, and "cause:N" for one of the summary's causes.
function condition(word) {
  const wanted = word.startsWith("on:") ? placesLike(word.slice(3)) : [];
  return (node) => node.text.includes(word) || wanted.includes(node.runsOn.toLowerCase()) || word === `cause:${node.cause}`;
}

const searchFor = (query) => find((search.value = query));

// Every word must occur. An exact name is shown first.
function find(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean), conditions = words.map(condition);
  const unknownPlace = words.some((word) => word.startsWith("on:") && !placesLike(word.slice(3)).length);
  for (const node of matches) node.element.classList.remove("match");
  matches = words.length ? view.nodes.filter((node) => conditions.every((fits) => fits(node))) : [];
  for (const node of matches) node.element.classList.add("match");
  byId("found").textContent = unknownPlace ? `try ${places().map((place) => `on:${place}`).join(", ")}` : words.length ? "no match" : "";
  select(matches.find((node) => node.name === query.trim()) ?? matches[0]);
  drawOverview();
}

function stepThroughMatches(direction) {
  const ordered = direction > 0 ? matches : [...matches].reverse();
  select(ordered.find((node) => (node.top - selected.top) * direction > 0) ?? ordered[0]);
}

function show(index) {
  [view, selected, matches] = [data.views[index], null, []];
  annotate();
  layOut();
  drawRows();
  drawSummary();
  fill("details", []);
  scroller.scrollTop = 0;
  drawWires();
  select(view.nodes.find((node) => node.runsOn === "host") ?? view.nodes[0]);
  find(search.value);
}

byId("graph").style.cssText = `--row: ${ROW}px; --reason: ${REASON}px`;
document.title = byId("title").title = byId("title").textContent = data.title;
fill("view", data.views.map((each) => element("option", "", `${each.method} ${assignments(each.sizes)}`)));
byId("view").hidden = data.views.length < 2;
byId("view").onchange = (event) => show(event.target.selectedIndex);
byId("next").onclick = () => stepThroughMatches(1);
byId("previous").onclick = () => stepThroughMatches(-1);
search.oninput = () => find(search.value);
search.onkeydown = (event) => { if (event.key === "Enter") stepThroughMatches(event.shiftKey ? -1 : 1); };
scroller.onscroll = () => { moveWindow(); keepWiresInView(); };
new ResizeObserver(() => { drawWires(); drawOverview(); }).observe(scroller);
byId("map").onpointerdown = byId("map").onpointermove = (event) => {
  const map = byId("map"), box = map.getBoundingClientRect(), fraction = (event.clientY - box.top) / box.height;
  if (event.type === "pointerdown") map.setPointerCapture(event.pointerId);
  if (map.hasPointerCapture(event.pointerId)) scroller.scrollTop = fraction * scroller.scrollHeight - scroller.clientHeight / 2;
};
document.onkeydown = (event) => {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.target.matches("input, select") || !(direction || event.key === "/")) return;
  event.preventDefault();
  if (direction) move(direction);
  else search.select();
};
show(0);
