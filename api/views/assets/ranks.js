// Computes what a rank holds, and its peers. Senders are chosen by the rules of ir/routing.py, which
// the plan's format version fixes.
const packed = Uint8Array.from(atob(document.getElementById("data").textContent), (c) => c.charCodeAt(0));
const data = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).json();

function remembered(make) {
  const known = new Map();
  return (key) => known.get(key) ?? known.set(key, make(key)).get(key);
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

const column = remembered((number) => {
  let value = 0;
  return data.columns[number].map((difference) => (value += difference));
});

// A run is [start, length, blocks, stride], and a row's region has a list of runs for each dim.
const table = remembered((number) => {
  const { rank, live, sets, ranges, op } = data.tables[number];
  const runs = ranges.map((columns) => {
    const [set, ...rest] = columns.map(column);
    const bySet = [];
    set.forEach((own, n) => (bySet[own] ??= []).push(rest.map((values) => values[n])));
    return bySet;
  });
  const region = remembered((row) => sets.map((own, dim) => runs[dim][column(own)[row]] ?? []));
  return { rank: column(rank), live: column(live), op, region };
});

function indicesBelow([start, length, blocks, stride], stop) {
  const whole = Math.min(blocks, Math.floor(Math.max(stop - start, 0) / stride));
  return whole * length + (whole < blocks ? Math.max(0, Math.min(length, stop - start - whole * stride)) : 0);
}

const gcd = (a, b) => (b ? gcd(b, a % b) : a);

// The overlap of two strided runs is periodic, so one period is counted and multiplied.
function sharedByRuns(a, b) {
  if (a[2] > b[2]) return sharedByRuns(b, a);
  const [start, length, blocks, stride] = a;
  const inBlock = (n) => indicesBelow(b, start + n * stride + length) - indicesBelow(b, start + n * stride);
  if (blocks === 1) return inBlock(0);
  const blockAt = (index) => Math.floor((index - start) / stride);
  const first = Math.max(0, blockAt(b[0]));
  const last = Math.min(blocks - 1, blockAt(b[0] + (b[2] - 1) * b[3] + b[1] - 1));
  if (first >= last) return first === last ? inBlock(first) : 0;
  const [inner, cycle] = [last - first - 1, b[3] / gcd(stride, b[3])];
  let shared = inBlock(first) + inBlock(last);
  for (let n = 0; n < Math.min(inner, cycle); n++) shared += inBlock(first + 1 + n) * Math.ceil((inner - n) / cycle);
  return shared;
}

function sharedAlong(runs, others) {
  let shared = 0;
  for (const run of runs) for (const other of others) shared += sharedByRuns(run, other);
  return shared;
}

const overlap = (a, b) => a.reduce((shared, runs, dim) => shared && shared * sharedAlong(runs, b[dim]), 1);
const interval = ([start, stop]) => (stop > start ? [[start, stop - start, 1, stop - start]] : []);
const shapeOf = (region) => region.map((runs) => sum(runs.map(([, length, blocks]) => length * blocks)));
const elementsOf = (region) => shapeOf(region).reduce((a, b) => a * b, 1);

function shardsOf(state, rank) {
  const own = table(state.table);
  return own.live.filter((row) => own.rank[row] === rank).map(own.region);
}

const route = remembered((number) => {
  const { columns, source, target, ...rest } = data.routes[number];
  const own = Object.fromEntries(Object.entries(columns).map(([name, values]) => [name, column(values)]));
  const [from, to] = [table(source), table(target)];
  const srcRank = own.srcRow.map((row) => from.rank[row]);
  const sets = [...grouped(own.srcRow.keys(), (src) => own.replicaSet[src]).values()].map((srcs) => {
    const senders = srcs.filter((src) => own.canSend[src]).map((src) => srcRank[src]);
    return { key: own.srcKey[srcs[0]], region: from.region(own.srcRow[srcs[0]]), holders: new Set(srcs.map((src) => srcRank[src])), senders };
  });
  return { ...rest, ...own, sets, dstRank: own.dstRow.map((row) => to.rank[row]), wanted: (dst) => to.region(own.dstRow[dst]) };
});

// Yields [sender, receiver, elements] for each piece that travels between these replica sets and destinations.
function* pieces(own, sets, dsts) {
  for (const set of sets) {
    const onNode = grouped(set.senders, (rank) => own.node[rank]);
    for (const dst of dsts) {
      const receiver = own.dstRank[dst];
      if (own.dstKey[dst] !== set.key || set.holders.has(receiver) || !set.senders.length) continue;
      const near = onNode.get(own.node[receiver]);
      const [senders, turn] = near ? [near, own.turnOnNode[dst]] : [set.senders, own.turn[dst]];
      const elements = overlap(set.region, own.wanted(dst));
      if (elements) yield [senders[(turn + own.rotation) % senders.length], receiver, elements];
    }
  }
}

// Returns the bytes that a rank sends to each peer, and those that it receives, over these routes.
function peersOf(routes, rank) {
  const peers = [new Map(), new Map()];
  for (const [number, uses] of grouped(routes, (number) => number)) {
    const own = route(number);
    const [out, back] = own.adjoint ? [peers[1], peers[0]] : peers;
    const count = (to, peer, elements) => to.set(peer, (to.get(peer) ?? 0) + elements * own.width * uses.length);
    const dsts = [...own.dstRank.keys()];
    for (const [sender, receiver, elements] of pieces(own, own.sets.filter((set) => set.holders.has(rank)), dsts)) {
      if (sender === rank) count(out, receiver, elements);
    }
    for (const [sender, , elements] of pieces(own, own.sets, dsts.filter((dst) => own.dstRank[dst] === rank))) {
      count(back, sender, elements);
    }
  }
  return peers;
}

function exchanges(routes, rank) {
  return peersOf(routes, rank).map((own, direction) => {
    const [verb, way] = direction ? ["receives", "from"] : ["sends", "to"];
    const parts = [...grouped(ascending(own.keys()), (peer) => own.get(peer))]
      .sort(([a], [b]) => b - a)
      .map(([amount, ranks]) => `${size(amount)} ${way} ${ranks.length > 1 ? "each of ranks" : "rank"} ${ranksText(ranks)}`);
    return `${verb} ${own.size > 1 ? `${size(sum([...own.values()]))}: ` : ""}${parts.join("; ") || "nothing"}`;
  });
}

function holding(state, rank) {
  const shards = shardsOf(state, rank);
  if (!shards.length) return "holds nothing";
  const [elements, { op }] = [sum(shards.map(elementsOf)), table(state.table)];
  const amount = state.width ? size(elements * state.width) : counted(elements, "element");
  const listed = shards.map((region) => `${shapeOf(region).join("x") || "0-d"} at [${region.map((runs) => runs.map(runText).join(" & ")).join(", ")}]`);
  return `holds ${amount}${op ? ` of summands of a ${op}` : ""}: ${listed.join("; ")}`;
}

function placeOf(state, rank) {
  let place = table(state.table).rank.indexOf(rank);
  if (!state.axes || place < 0) return "";
  const words = [];
  for (const [name, count] of [...state.axes].reverse()) {
    words.unshift(`${name}=${place % count}`);
    place = Math.floor(place / count);
  }
  return ` (${words.join(", ")})`;
}

// Returns the share of each of a picture's cells that some regions cover, counting each once.
function sharesOfCells(picture, regions) {
  const shares = picture.cells.map(() => 0);
  const along = picture.edges.map((edges) =>
    remembered((runs) =>
      edges.slice(1).map((stop, band) => [band, sharedAlong(runs, interval([edges[band], stop])) / (stop - edges[band])]).filter(([, share]) => share),
    ),
  );
  for (const region of new Map(regions.map((region) => [String(region), region])).values()) {
    let met = [[0, 1]];
    for (const dim of picture.order) {
      const bands = picture.edges[dim].length - 1;
      met = met.flatMap(([cell, share]) => along[dim](region[dim]).map(([band, own]) => [cell * bands + band, share * own]));
    }
    for (const [cell, share] of met) shares[cell] += share;
  }
  return shares;
}

function ranksThatMeet(state, box) {
  const [own, region] = [table(state.table), box.map(interval)];
  return ascending(new Set(own.live.filter((row) => overlap(own.region(row), region)).map((row) => own.rank[row])));
}
