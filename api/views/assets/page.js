// Text from users is inserted only through textContent. The markup in `svgs` is already escaped.
// Using a control never rebuilds that control, so it keeps the keyboard focus.
const byId = (id) => document.getElementById(id);
const { sides } = data;
const [allRanks, sideOf] = [column(data.ranks), column(data.sideOf)];
const allNames = data.kinds.flatMap((kind) => kind.names);
const shown = { tensors: null, state: 0, rank: data.rank ?? allRanks[0] };
const [MOST_FLIGHTS, MOST_ROWS, LONGEST_LINE] = [600, 12, 220];

function add(parent, tag, attributes = {}, text = "") {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(namespace, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function cleared(id) {
  byId(id).replaceChildren();
  return byId(id);
}

// A long line is truncated, and expands on request.
function addLine(parent, text, attributes = {}) {
  if (text.length <= LONGEST_LINE) return add(parent, "p", attributes, text);
  const details = add(parent, "details", attributes);
  add(details, "summary", {}, `${text.slice(0, LONGEST_LINE).replace(/[, ][^, ]*$/, "")} \u2026 show all`);
  return add(details, "p", {}, text);
}

function press(id, chosen) {
  byId(id).querySelectorAll("button").forEach((button, number) => button.setAttribute("aria-pressed", number === chosen));
}

const box = ([x, y, width, height]) => ({ x, y, width, height });
const nodeOf = (side) => (sides[side].nodes.length === 1 ? sides[side].nodes[0] : null);
const sharedNodes = new Set(sides.map((_, side) => nodeOf(side))).size;
const groupsByNode = sharedNodes > 1 && sharedNodes < sides.length;

// Selects tensors of one group (a `kind`), and sums each step's routes and time over them.
function tensorsOf(kind, fits = () => true) {
  const places = [...kind.names.keys()].filter((place) => fits(kind.names[place]));
  const names = places.map((place) => kind.names[place]);
  const steps = kind.steps.map((title, step) => {
    const own = places.map((place) => kind.variants[kind.variantOf[place]][step]);
    const routes = own.flatMap(({ routes }) => routes);
    return { title, own, routes, seconds: sum(own.map(({ seconds }) => seconds)), bytes: sum(routes.map((n) => data.routes[n].bytes)) };
  });
  const few = names.length > 3 ? `${names[0]}, \u2026, ${names.at(-1)}` : names.join(", ");
  const isWhole = names.length === kind.names.length;
  return { kind, names, steps, isWhole, title: isWhole ? kind.title : few, bytes: sum(steps.map((step) => step.bytes)) };
}

const wholeKinds = data.kinds.map((kind) => tensorsOf(kind));

const trafficOf = remembered((step) => {
  const bytes = Array(sides.length ** 2).fill(0);
  for (const [number, uses] of grouped(step.routes, (number) => number)) {
    column(data.routes[number].matrix).forEach((own, cell) => (bytes[cell] += own * uses.length));
  }
  return bytes;
});

function search() {
  const query = byId("search").value;
  const titled = data.kinds.find((kind) => kind.title === query.trim());
  const fitting = titled ? new Set(titled.names) : matching(allNames, query);
  const found = data.kinds.map((kind) => tensorsOf(kind, (name) => fitting.has(name))).filter(({ names }) => names.length);
  const [count, bytes] = [sum(found.map(({ names }) => names.length)), sum(found.map(({ bytes }) => bytes))];
  found.sort((a, b) => b.bytes - a.bytes);
  // A tensor with exactly this name comes first, in a row of its own, even if others match too.
  const named = found.find(({ names }) => count > 1 && names.includes(query));
  if (named?.names.length === 1) found.splice(found.indexOf(named), 1);
  if (named) found.unshift(tensorsOf(named.kind, (name) => name === query));
  const body = cleared("rows");
  found.forEach((tensors, number) => {
    const row = add(body, "tr", number < MOST_ROWS ? {} : { hidden: "" });
    add(add(row, "td"), "button", {}, tensors.title);
    const steps = tensors.kind.steps.join("; ") || "none";
    for (const text of [size(tensors.bytes), tensors.names.length, tensors.kind.form, steps]) add(row, "td", {}, text);
    row.onclick = () => {
      press("rows", number);
      choose(tensors);
    };
  });
  const miss = `No tensor matches. Try words from a name, or a pattern such as ${byId("search").placeholder}.`;
  byId("found").textContent = count ? `${counted(count, "tensor")}, ${size(bytes)} sent.` : miss;
  for (const part of [body.closest(".scroll"), byId("layouts"), byId("traffic")]) part.hidden = !count;
  byId("more").hidden = found.length <= MOST_ROWS;
  byId("more").textContent = `Show all ${found.length} rows`;
  body.firstChild?.click();
}

function choose(tensors) {
  const { kind, names, steps } = (shown.tensors = tensors);
  const about = cleared("chosen");
  if (data.isModel) {
    add(about, "h3", {}, `${tensors.title}: ${names.length} x ${kind.form}`);
    if (names.length > 1) addLine(about, names.join(", "), { class: "faint" });
  }
  listSteps(kind, steps);
  const graph = cleared("graph");
  const pace = allNames.length === 1 ? "" : names.length === 1 ? " if moved alone" : " if moved one by one";
  kind.states.forEach((state, number) => {
    const step = steps[number - 1];
    if (number) {
      const arrow = add(graph, "div", { class: "step" }, `\u2192 ${step?.title ?? "no step"} \u2192`);
      add(arrow, "span", {}, step ? `${size(step.bytes)}, ${duration(step.seconds)}${pace}` : "");
    }
    const button = add(graph, "button", {}, state.spelt);
    add(button, "span", {}, state.title);
    button.onclick = () => goTo(number);
  });
  shown.state = 0;
  goTo(0);
  byId("picked").style.minHeight = "";
  if (byId("rank").ariaInvalid === "true") byId("rank").value = "";
  drawRank();
}

// Returns the most bytes that any rank sends, or receives, over these routes.
function busiestRank(routes) {
  const loads = [[], []];
  for (const [number, uses] of grouped(routes, (number) => number)) {
    const { width, loads: columns } = data.routes[number];
    loads.forEach((load, way) => column(columns[way]).forEach((own, rank) => (load[rank] = (load[rank] ?? 0) + own * width * uses.length)));
  }
  return largest(loads.flat());
}

function listSteps(kind, steps) {
  const [body, calls] = [cleared("step-rows"), cleared("calls")];
  steps.forEach(({ title, own, routes, seconds }, place) => {
    const figures = [size(busiestRank(routes)), size(largest(own.map(({ scratch }) => scratch))), duration(seconds)];
    const row = add(body, "tr");
    for (const text of [place + 1, title, own[0].groups, kind.states[place + 1].spelt, ...figures]) add(row, "td", {}, text);
    const ways = [...new Set(own.map(({ call }) => call))].filter(Boolean);
    if (ways.length) add(calls, "p", {}, `Step ${place + 1} is ${ways.join(" or ")}.`);
  });
  byId("no-step").hidden = steps.length;
  byId("step-table").hidden = !steps.length;
  byId("on-nccl").hidden = !calls.firstChild;
}

function goTo(wanted) {
  const { states, picture } = shown.tensors.kind;
  const number = Math.max(0, Math.min(wanted, states.length - 1));
  const advanced = number === shown.state + 1;
  shown.state = number;
  press("graph", number);
  byId("back").setAttribute("aria-disabled", number === 0);
  byId("next").setAttribute("aria-disabled", number === states.length - 1);
  addLine(cleared("placed"), `${states[number].title}: ${states[number].placed}`);
  addLine(cleared("meaning"), states[number].meaning);
  for (const id of ["drawn", "mesh-view"]) byId(id).hidden = !picture;
  const notes = cleared("notes");
  const undrawn = "The page has no room for this picture. Draw it with --tensor NAME.";
  for (const note of picture?.notes ?? [undrawn]) add(notes, "p", {}, note);
  if (picture) {
    byId("tensor").setAttribute("viewBox", `-1 -1 ${data.width + 2} ${picture.height + 2}`);
    byId("tensor").innerHTML = picture.svgs[number];
    listTiles();
    drawSides(picture, advanced);
  }
  drawMatrix();
}

function listTiles() {
  const { states, picture } = shown.tensors.kind;
  const list = cleared("tiles");
  for (const [marks, indices] of byId("tile-list").open ? picture.tiles[shown.state] : []) {
    const ranks = ranksText(ranksThatMeet(states[shown.state], indices)) || "empty";
    addLine(list, `[${indices.map((ends) => ends.join(":")).join(", ")}] ${marks}${ranks}`);
  }
}

const heldBySides = remembered((state) => {
  const own = table(state.parts);
  const rows = grouped(own.live, (row) => sideOf[own.rank[row]]);
  return sides.map((_, side) => sharesOfCells(shown.tensors.kind.picture, (rows.get(side) ?? []).map(own.region)));
});

function drawSides(picture, advanced) {
  const { kind, steps } = shown.tensors;
  const state = kind.states[shown.state];
  const [held, before] = [heldBySides(state), advanced && heldBySides(kind.states[shown.state - 1])];
  const arrivals = [];
  let isPartial = false;
  const drawings = [...byId("mesh").querySelectorAll("svg")];
  drawings.forEach((drawing, side) => {
    drawing.replaceChildren();
    drawing.setAttribute("viewBox", `0 0 ${data.width} ${picture.height}`);
    // A few pale blocks in a small tile are hard to see without an outline.
    const isSparse = held[side].filter(Boolean).length * 8 <= held[side].length;
    held[side].forEach((share, cell) => {
      if (!share) return;
      const isWhole = share > 1 - 1e-9;
      isPartial ||= !isWhole;
      const block = add(drawing, "rect", { ...box(picture.cells[cell]), fill: picture.colours[cell], opacity: isWhole ? 1 : 0.35 });
      if (!isWhole && isSparse) block.classList.add("part");
      if (table(state.table).op) add(drawing, "rect", { ...box(picture.cells[cell]), fill: "url(#pending)" });
      if (before && !before[side][cell]) arrivals.push({ block, side, cell });
    });
  });
  byId("pale").hidden = !isPartial;
  const step = steps[shown.state - 1];
  if (step && arrivals.length <= MOST_FLIGHTS && !matchMedia("(prefers-reduced-motion)").matches) {
    fly(arrivals, drawings.map((drawing) => drawing.getBoundingClientRect()), trafficOf(step), before);
  }
}

// A block's animation starts at a side (a rank, or a bin of ranks) that held it and sends to its new holder.
function fly(arrivals, places, traffic, before) {
  for (const { block, side, cell } of arrivals) {
    const from = sides.findIndex((_, other) => before[other][cell] && traffic[other * sides.length + side]);
    if (from < 0) continue;
    const scale = data.width / places[side].width;
    const [x, y] = ["left", "top"].map((edge) => (places[from][edge] - places[side][edge]) * scale);
    block.animate({ transform: [`translate(${x}px, ${y}px)`, "none"] }, { duration: 700, easing: "ease-in-out" });
  }
}

function drawRank() {
  const { rank, tensors } = shown;
  const { kind, steps, names } = tensors;
  const sections = kind.states.map((state, number) => {
    const step = steps[number - 1];
    const title = step ? `Step ${number}, ${step.title}, to` : capitalised(state.title);
    return [`${title} ${state.spelt}${placeOf(state, rank)}`, ...(step ? exchanges(step.routes, rank) : []), holding(state, rank)];
  });
  if (allNames.length > 1) {
    const held = (end) => sum(data.kinds.map(({ states, names }) => sum(shardsOf(states.at(end), rank).map(elementsOf)) * states.at(end).width * names.length));
    const routes = wholeKinds.flatMap(({ steps }) => steps.flatMap((step) => step.routes));
    sections.push(["All tensors", `holds ${size(held(0))} before, and ${size(held(-1))} after`, ...exchanges(routes, rank)]);
  }
  const panel = cleared("picked");
  byId("rank").ariaInvalid = false;
  add(panel, "h3", {}, `Rank ${rank}${data.node == null ? "" : ` on node ${column(data.node)[rank]}`}`);
  if (data.isModel) add(panel, "p", { class: "faint" }, `In ${tensors.title}${names.length > 1 ? `: shards of one tensor, and traffic of all ${names.length}` : ""}`);
  for (const [title, ...lines] of sections) {
    add(panel, "h4", {}, title);
    for (const line of lines) addLine(panel, line, { class: "line" });
  }
  for (const note of ranksLegend(sections.flat())) add(panel, "p", { class: "faint" }, note);
  press("mesh", sideOf[rank]);
}

// Shows a rank, or an error, while `control` stays where it is on the screen. The panel never gets
// shorter, as the browser would scroll if the page did.
function redrawPanel(control, draw) {
  const top = control.getBoundingClientRect().top;
  byId("picked").style.minHeight = `${byId("picked").offsetHeight}px`;
  draw();
  drawMatrix();
  scrollBy(0, control.getBoundingClientRect().top - top);
}

function lookUp() {
  const input = byId("rank");
  const text = input.value.trim() || String(shown.rank);
  const isKnown = /^\d+$/.test(text) && allRanks.includes(Number(text));
  if (isKnown) shown.rank = Number(text);
  input.ariaInvalid = !isKnown;
  const refuse = () => addLine(cleared("picked"), `There is no rank ${text}. Type one of the ranks ${ranksText(allRanks)}.`, { class: "error" });
  redrawPanel(input, isKnown ? drawRank : refuse);
}

function pick(side, control) {
  shown.rank = sides[side].first;
  byId("rank").value = "";
  redrawPanel(control, drawRank);
}

function drawMatrix() {
  if (data.whole == null) return;
  const { kind, steps, title } = shown.tensors;
  const number = shown.state || 1;
  const step = byId("whole").checked || !kind.picture ? null : steps[number - 1];
  const traffic = step ? trafficOf(step) : column(data.whole);
  byId("traffic-title").textContent = step ? `step ${number}, ${step.title}${data.isModel ? `, of ${title}` : ""}` : "the whole plan";
  const matrix = cleared("matrix");
  const [margin, length, most] = [46, 300, Math.max(...traffic)];
  const cell = length / sides.length;
  const at = (side) => margin + side * cell;
  matrix.setAttribute("viewBox", `0 12 ${margin + length + 2} ${margin + length - 10}`);
  add(matrix, "rect", { ...box([margin, margin, length, length]), fill: "var(--well)" });
  add(matrix, "text", { x: margin + length / 2, y: 24, "text-anchor": "middle" }, "receiver");
  add(matrix, "text", { x: -margin - length / 2, y: 9, "text-anchor": "middle", transform: "rotate(-90)" }, "sender");
  sides.forEach(({ name, first }, from) => {
    if (from % Math.ceil(sides.length / (data.areRanks ? 16 : 8)) === 0) {
      add(matrix, "text", { x: margin - 4, y: at(from + 0.5) + 3, "text-anchor": "end" }, first);
      add(matrix, "text", { x: at(from + 0.5), y: margin - 5, "text-anchor": "middle" }, first);
    }
    sides.forEach((other, to) => {
      const bytes = traffic[from * sides.length + to];
      if (!bytes) return;
      const opacity = 0.12 + (0.58 * bytes) / most;
      const square = add(matrix, "rect", { ...box([at(to), at(from), cell * 0.96, cell * 0.96]), fill: "var(--accent)", opacity });
      add(square, "title", {}, `${name} to ${other.name}: ${size(bytes)}`);
      square.onclick = () => pick(from, matrix);
      if (sides.length <= 8) {
        const style = `fill:var(--ink);pointer-events:none;font-size:${Math.min(10, cell / 5)}px`;
        add(matrix, "text", { x: at(to + 0.5), y: at(from + 0.5) + 3, "text-anchor": "middle", style }, size(bytes));
      }
    });
  });
  const outline = (d, stroke) => add(matrix, "path", { d, stroke, fill: "none", "pointer-events": "none" });
  sides.forEach((_, side) => {
    if (groupsByNode && side && nodeOf(side) !== nodeOf(side - 1)) {
      outline(`M${at(side)} ${margin}v${length}M${margin} ${at(side)}h${length}`, "var(--ink)");
    }
  });
  const picked = at(sideOf[shown.rank]);
  outline(`M${picked} ${margin}h${cell}v${length}h${-cell}zM${margin} ${picked}h${length}v${cell}h${-length}z`, "var(--warn)");
  byId("scale").textContent = [
    most ? `The strongest colour is ${size(most)}.` : "Nothing is sent.",
    groupsByNode ? "Lines separate the nodes." : "",
    data.areRanks ? "" : "Each row and column is a group of ranks, named by its first.",
    `The outline is ${sides[sideOf[shown.rank]].name}.`,
  ].join(" ");
}

function addSides() {
  const mesh = byId("mesh");
  mesh.style.setProperty("--tile", `${sides.length <= 8 ? 96 : sides.length <= 24 ? 64 : 40}px`);
  let group = mesh;
  sides.forEach(({ name, first }, side) => {
    if (groupsByNode && (!side || nodeOf(side) !== nodeOf(side - 1))) {
      group = add(mesh, "div", { class: "node" });
      add(group, "span", {}, `node ${nodeOf(side)}`);
    }
    const button = add(group, "button", { "aria-label": name, title: name });
    add(button, "span", {}, data.areRanks ? first : `${first}\u2026`);
    add(button, "svg", { "shape-rendering": "crispEdges", "aria-hidden": true });
    button.onclick = () => pick(side, button);
  });
  byId("mesh-title").textContent = `What each ${data.areRanks ? "rank" : "group of ranks"} holds; pick one`;
}

byId("back").onclick = () => goTo(shown.state - 1);
byId("next").onclick = () => goTo(shown.state + 1);
byId("whole").onchange = drawMatrix;
byId("tile-list").ontoggle = listTiles;
byId("rank").oninput = lookUp;
byId("rank").onfocus = () => byId("rank").select();
byId("search").oninput = search;
byId("more").onclick = () => {
  const rows = [...byId("rows").children];
  for (const row of rows) row.hidden = false;
  rows[MOST_ROWS].querySelector("button").focus();
  byId("more").hidden = true;
};
document.addEventListener("keydown", (event) => {
  const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const needsArrows = event.target.matches("input:not([type=checkbox]), .scroll");
  if (way && !needsArrows && !event.altKey && !event.metaKey) goTo(shown.state + way);
});
// Phones hide scroll bars, so a table that does not fit says that it scrolls.
const clipping = new ResizeObserver(() => requestAnimationFrame(() => {
  for (const frame of document.querySelectorAll(".scroll")) frame.classList.toggle("clipped", frame.scrollWidth > frame.clientWidth);
}));
for (const element of document.querySelectorAll("main, .scroll table")) clipping.observe(element);
byId("rank").placeholder = `${allRanks[0]} to ${allRanks.at(-1)}`;
byId("search").value = data.query;
byId("search").placeholder = data.kinds[0].title?.split(", ")[0] ?? "";
addSides();
if (data.isModel) search();
else choose(wholeKinds[0]);
