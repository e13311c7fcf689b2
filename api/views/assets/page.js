"use strict";
// Users' text goes in by textContent only. The markup in `svg` and `table` comes escaped.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const sides = data.sides;
const shown = { family: 0, state: 0, side: 0 };
const MOST_FLIGHTS = 600;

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

const holds = (state, side, cell) => (parseInt(state.held[side][cell >> 2], 16) >> (3 - (cell & 3))) & 1;
const bytes = (traffic, from, to) => traffic.bytes[traffic.cells[from][to]];
const amount = (traffic, from, to) => traffic.texts[traffic.cells[from][to]];
const box = ([x, y, width, height]) => ({ x, y, width, height });
const nodeOf = (side) => (sides[side].nodes.length === 1 ? sides[side].nodes[0] : null);
const sharedNodes = new Set(sides.map((_, side) => nodeOf(side))).size;
const groupsByNode = sharedNodes > 1 && sharedNodes < sides.length;

function drawGraph(family) {
  const graph = cleared("graph");
  family.states.forEach((state, number) => {
    if (number) {
      const step = add(graph, "div", { class: "step" }, `\u2192 ${state.step?.kind ?? "no step"} \u2192`);
      add(step, "span", {}, state.step?.cost ?? "");
    }
    const button = add(graph, "button", { "aria-pressed": number === shown.state }, state.layout);
    add(button, "span", {}, state.title);
    button.onclick = () => show({ state: number });
  });
  byId("back").disabled = shown.state === 0;
  byId("next").disabled = shown.state === family.states.length - 1;
}

function drawTensor(family, state) {
  byId("tensor").setAttribute("viewBox", `-1 -1 ${data.width + 2} ${family.height + 2}`);
  byId("tensor").innerHTML = state.svg;
  byId("placed").textContent = `${state.title}: ${state.placed}`;
  const notes = cleared("notes");
  for (const note of family.notes) add(notes, "p", {}, note);
}

function drawMesh(family, state, before) {
  const mesh = cleared("mesh");
  mesh.style.setProperty("--tile", `${sides.length <= 8 ? 110 : sides.length <= 24 ? 64 : 40}px`);
  const arrivals = [];
  let group = mesh;
  const pictures = sides.map(({ name, short }, side) => {
    if (groupsByNode && (!side || nodeOf(side) !== nodeOf(side - 1))) {
      group = add(mesh, "div", { class: "node" });
      add(group, "span", {}, `node ${nodeOf(side)}`);
    }
    const button = add(group, "button", { "aria-pressed": side === shown.side, "aria-label": name, title: name });
    add(button, "span", {}, data.areRanks ? short : `${short}\u2026`);
    button.onclick = () => show({ side });
    const picture = add(button, "svg", { viewBox: `0 0 ${data.width} ${family.height}`, "shape-rendering": "crispEdges" });
    family.cells.forEach((cell, number) => {
      if (!holds(state, side, number)) return;
      const block = add(picture, "rect", { ...box(cell), fill: family.colours[number] });
      if (state.pending) add(picture, "rect", { ...box(cell), fill: "url(#pending)" });
      if (before && !holds(before, side, number)) arrivals.push({ block, side, number });
    });
    return picture;
  });
  if (state.step && arrivals.length <= MOST_FLIGHTS && !matchMedia("(prefers-reduced-motion)").matches) {
    fly(arrivals, pictures.map((picture) => picture.getBoundingClientRect()), state, before);
  }
}

// A block sets out from a side that held it and that sends to its new holder.
function fly(arrivals, places, state, before) {
  for (const { block, side, number } of arrivals) {
    const from = sides.findIndex((_, other) => holds(before, other, number) && bytes(state.step.traffic, other, side));
    if (from < 0) continue;
    const scale = data.width / places[side].width;
    const [x, y] = ["left", "top"].map((edge) => (places[from][edge] - places[side][edge]) * scale);
    block.animate({ transform: [`translate(${x}px, ${y}px)`, "none"] }, { duration: 700, easing: "ease-in-out" });
  }
}

function partners(way, textOf) {
  const byAmount = new Map();
  sides.forEach(({ name }, other) => {
    const text = textOf(other);
    if (text) byAmount.set(text, [...(byAmount.get(text) ?? []), name]);
  });
  const listed = [...byAmount].slice(0, 4).map(([text, names]) => {
    const few = names.slice(0, 4).map((name) => name.replace(/^ranks? /, "")).join(", ");
    const more = names.length > 4 ? ` and ${names.length - 4} more` : "";
    return names.length > 1 ? `${text} ${way} each of ranks ${few}${more}` : `${text} ${way} ${names[0]}`;
  });
  const [only, second] = [...byAmount.values()].flat();
  if (only && !second) return ` ${way} ${only}`;
  return listed.length ? ` (${listed.join("; ")}${byAmount.size > 4 ? "; \u2026" : ""})` : "";
}

function drawPicked(family, state) {
  const panel = cleared("picked");
  const side = shown.side;
  const line = (lead, text) => {
    const row = add(panel, "p");
    add(row, "b", {}, lead);
    row.append(` ${text}`);
  };
  line(sides[side].name, `${data.areRanks ? "holds" : "hold"} ${state.holds[side]}`);
  // The source has no step before it, so it shows the step that comes next.
  const number = shown.state || 1;
  const traffic = family.states[number].step?.traffic;
  if (!traffic) return;
  const sent = partners("to", (other) => bytes(traffic, side, other) && amount(traffic, side, other));
  const received = partners("from", (other) => bytes(traffic, other, side) && amount(traffic, other, side));
  line(`step ${number}`, `sends ${traffic.sent[side]}${sent}`);
  line(`step ${number}`, `receives ${traffic.received[side]}${received}`);
  if (family.count > 1) add(panel, "p", { class: "faint" }, `Shards are of one tensor, and traffic of all ${family.count}.`);
}

function drawMatrix(family) {
  const step = byId("whole").checked ? null : family.states[shown.state || 1].step;
  const traffic = step ? step.traffic : data.whole;
  byId("traffic-title").textContent = step ? `step ${shown.state || 1}, ${step.kind}` : "the whole plan";
  const matrix = cleared("matrix");
  const [margin, length] = [46, 300];
  const cell = length / sides.length;
  const most = traffic.bytes.at(-1);
  const at = (side) => margin + side * cell;
  matrix.setAttribute("viewBox", `0 12 ${margin + length + 2} ${margin + length - 10}`);
  add(matrix, "rect", { ...box([margin, margin, length, length]), fill: "var(--well)" });
  add(matrix, "text", { x: margin + length / 2, y: 24, "text-anchor": "middle" }, "receiver");
  add(matrix, "text", { x: -margin - length / 2, y: 9, "text-anchor": "middle", transform: "rotate(-90)" }, "sender");
  sides.forEach(({ name, short }, from) => {
    if (from % Math.ceil(sides.length / (data.areRanks ? 16 : 8)) === 0) {
      add(matrix, "text", { x: margin - 4, y: at(from + 0.5) + 3, "text-anchor": "end" }, short);
      add(matrix, "text", { x: at(from + 0.5), y: margin - 5, "text-anchor": "middle" }, short);
    }
    sides.forEach((other, to) => {
      if (!bytes(traffic, from, to)) return;
      const opacity = 0.12 + (0.58 * bytes(traffic, from, to)) / most;
      const square = add(matrix, "rect", { ...box([at(to), at(from), cell * 0.96, cell * 0.96]), fill: "var(--accent)", opacity });
      add(square, "title", {}, `${name} to ${other.name}: ${amount(traffic, from, to)}`);
      square.onclick = () => show({ side: from });
      if (sides.length <= 8) {
        const style = `fill:var(--ink);pointer-events:none;font-size:${Math.min(10, cell / 5)}px`;
        add(matrix, "text", { x: at(to + 0.5), y: at(from + 0.5) + 3, "text-anchor": "middle", style }, amount(traffic, from, to));
      }
    });
  });
  const outline = (d, stroke) => add(matrix, "path", { d, stroke, fill: "none", "pointer-events": "none" });
  sides.forEach((_, side) => {
    if (groupsByNode && side && nodeOf(side) !== nodeOf(side - 1)) {
      outline(`M${at(side)} ${margin}v${length}M${margin} ${at(side)}h${length}`, "var(--ink)");
    }
  });
  const picked = at(shown.side);
  outline(`M${picked} ${margin}h${cell}v${length}h${-cell}zM${margin} ${picked}h${length}v${cell}h${-length}z`, "var(--warn)");
  byId("scale").textContent = [
    most ? `The strongest colour is ${traffic.texts.at(-1)}.` : "Nothing is sent.",
    groupsByNode ? "Lines separate the nodes." : "",
    data.areRanks ? "" : "Each row and column is a group of ranks, named by its first.",
    `The outline is ${sides[shown.side].name}.`,
  ].join(" ");
}

function show(change) {
  const previous = { ...shown };
  const focused = ["graph", "mesh"].find((id) => byId(id).contains(document.activeElement));
  Object.assign(shown, change);
  const family = data.families[shown.family];
  shown.state = Math.max(0, Math.min(shown.state, family.states.length - 1));
  const state = family.states[shown.state];
  const advanced = shown.family === previous.family && shown.state === previous.state + 1;
  byId("family").textContent = family.title || "use the arrow keys";
  byId("steps").innerHTML = family.table;
  rows.forEach((row, number) => row.classList.toggle("chosen", number === shown.family));
  drawGraph(family);
  drawTensor(family, state);
  drawMesh(family, state, advanced ? family.states[previous.state] : null);
  drawPicked(family, state);
  drawMatrix(family);
  if (focused) byId(focused).querySelector('[aria-pressed="true"]').focus();
}

const rows = [...document.querySelectorAll("#tensors tbody tr")].slice(0, data.families.length);
rows.forEach((row, family) => {
  row.tabIndex = 0;
  row.onclick = () => show({ family, state: 0 });
  row.onkeydown = (event) => event.key === "Enter" && row.click();
});
byId("mesh-title").textContent = `What each ${data.areRanks ? "rank" : "group of ranks"} holds; pick one`;
byId("back").onclick = () => show({ state: shown.state - 1 });
byId("next").onclick = () => show({ state: shown.state + 1 });
byId("whole").onchange = () => show({});
document.onkeydown = (event) => {
  const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (way && !event.altKey && !event.metaKey) show({ state: shown.state + way });
};
show({});
