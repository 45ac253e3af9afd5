// Draws the data that report.cc gathers. Names reach the page only as text nodes or canvas text.
"use strict";

const byId = (id) => document.getElementById(id);
const recordings = JSON.parse(byId("data").textContent);  // A job's processes, or a snapshot's devices.
const data = recordings[location.hash.slice(1)] ?? recordings.find((r) => r.summary.failures) ??
  recordings.reduce((a, b) => (b.summary.peak_bytes > a.summary.peak_bytes ? b : a));
const { summary } = data;

const PALETTE = ["#4c83d6", "#ec9a3c", "#4fae7b", "#a679d2", "#3fb3c4", "#d9739f", "#b5b043", "#a9795c"];
const PLACES = ["heap", "arena", "output", "read-only", "mapped file", "shared memory", "other allocator"];
const ROLES = ["", "parameter", "gradient", "optimizer", "activation", "temporary", "other"];
const ROLE_COLOURS = { parameter: 0, optimizer: 3, other: 7, gradient: 2, activation: 1, temporary: 5 };  // From below.
const LABEL_COLUMNS = 8;
const [COPY, REFUSAL, FAILURE] = [0, 1, 2];
const MARGIN = { left: 72, right: 12 };
const MAX_ROWS = 200;
const DIMMED = 0.13;

// ---- Helpers

// The index of the last item whose key is at most `value`, or 0.
function locate(items, value, key = (item) => item) {
  let [low, high] = [0, items.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (key(items[middle]) <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (groups.has(name)) groups.get(name).push(item);
    else groups.set(name, [item]);
  }
  return groups;
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function formatBytes(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes || 1) / 10), 0, 4);
  const digits = (bytes / 1024 ** power).toFixed(power ? 2 : 0);
  return `${digits} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function formatTime(nanoseconds, precision = 4) {
  const power = clamp(Math.floor(Math.log10(nanoseconds || 1) / 3), 0, 3);
  return `${Number((nanoseconds / 1000 ** power).toPrecision(precision))} ${["ns", "\u00b5s", "ms", "s"][power]}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// ---- The trace

const frames = data.frames.map(([caller, file, name, line, site]) => ({
  caller, site, name: data.texts[name],
  text: `${data.texts[file].split(/\/(?:site|dist)-packages\//).pop()}:${line} (${data.texts[name]})`,
  brief: `${data.texts[file].split("/").pop()}:${line} (${data.texts[name].split(".").pop()})`,
}));

// Modules that differ only in their numbers are alike: `layers.*.linear1`.
const folded = (module) => module.replace(/(?<=^|[._])\d+(?=\.|$)/g, "*");

function label([tensorId, typeId, node, opId, stack, moduleId, roleId, stream]) {
  const { texts } = data;
  const [tensor, type, op, module, role] = [texts[tensorId], texts[typeId], texts[opId], texts[moduleId], ROLES[roleId]];
  const line = stack ? frames[frames[stack].site].brief : "";
  const owner = (role && line) || texts[node] || line;
  const call = stack && frames[stack].brief !== owner ? frames[stack].name : "";
  return {
    tensor, type, op, stack, module, role, line, owner, node: texts[node], stream: texts[stream],
    what: role || line ? `${op.replace("aten::", "")} ${type}`.trim() || call : type,
    colour: PALETTE.length, matches: true,
  };
}

function shape(row) {
  const [since, until, address, bytes, place, step, born, backing, backingBytes, source, isJoin] = row.slice(LABEL_COLUMNS);
  const { tensor, type, op, stack, module, role, line, owner, node, stream, what, colour, matches } = label(row);
  return {  // One literal with every field: objects built up in pieces are several times slower.
    tensor, type, op, stack, module, role, line, owner, node, stream, what, colour, matches,
    since, until, address, bytes, place, step, born, backing, backingBytes, isJoin, source: data.texts[source],
    isForward: false, offset: NaN, from: NaN, to: NaN,
  };
}

const blocks = data.blocks.map(shape).sort((a, b) => a.since - b.since);
const views = data.views.map(shape);
const holds = data.holds.map(shape);
const cells = data.cells.map(([since, until, address, bytes, merged, area]) => (
  { since, until, address, bytes, merged, density: area / (bytes * (until - since) || 1) }));
const notes = data.notes.map((row) => {
  const [since, kind, address, bytes, step, from, source, reason] = row.slice(LABEL_COLUMNS);
  // A refused output has no place yet, so its mark goes on the input that it could not have.
  return Object.assign(label(row), {
    since, until: since, kind, address: kind === COPY ? address : from, bytes, step, reason,
    source: data.texts[source],
  });
});
const backings = [...groupBy(blocks.filter((block) => block.backingBytes),
  (block) => `${block.step} ${block.backing} ${block.backingBytes}`).values()].map((fields) => ({
  since: fields[0].since, until: fields.reduce((last, field) => Math.max(last, field.until), 0),
  address: fields[0].backing, bytes: fields[0].backingBytes,
}));

// The parts of an allocation, and the tensors that were written over them, share its birth.
const allocations = groupBy(blocks, (block) => block.born);
const chainOf = (block) => allocations.get(block.born).filter((other) => (
  other.address < block.address + block.bytes && block.address < other.address + other.bytes));
for (const parts of allocations.values()) {
  for (const part of parts) part.isForward = !part.role && part.tensor !== parts[0].tensor;
}

const point = ([tick, time, live, held, resident = 0]) => ({ tick, time, live, held, resident });
const peak = point(data.peak);
const points = [...data.points.map(point), point([...data.end, 0, 0])];
const pointAt = (tick) => (tick === peak.tick ? peak : points[locate(points, tick, (p) => p.tick)]);
const isExact = points.length > summary.events + 1;

// A point may stand for several ticks. If no block was merged, the fullest of them can be found.
function findFullestTicks() {
  const changes = blocks.flatMap((b) => [[b.since, b.bytes], [b.until, -b.bytes]]).sort((a, b) => a[0] - b[0] || a[1] - b[1]);
  let live = 0;
  for (const [tick, bytes] of changes) {
    const covering = points[locate(points, tick, (p) => p.tick)];
    if ((live += bytes) === covering.live) covering.fullest ??= tick;
  }
}
if (!isExact && !cells.length) findFullestTicks();

function interpolate(value, from, to) {
  const index = Math.min(locate(points, value, (p) => p[from]), points.length - 2);
  const [a, b] = [points[index], points[index + 1]];
  return a[to] + (b[to] - a[to]) * clamp((value - a[from]) / (b[from] - a[from] || 1), 0, 1);
}
const timeOf = (tick) => interpolate(tick, "tick", "time");

// The ways to colour blocks. The first that the recording can give is the default.
const COLOURINGS = Object.fromEntries(Object.entries({
  role: (block) => block.role,
  module: (block) => folded(block.module),
  line: (block) => block.line || (summary.device && block.node),  // A GPU's backward pass has no stack.
  op: (block) => block.op,
  node: (block) => block.node,
  stream: (block) => block.stream,
}).filter(([name, key]) => (name === "role" ? summary.roles : blocks.some(key))));
if (summary.streams?.length < 2) delete COLOURINGS.stream;

// The families that take the most room get the colours. The longest-lived lie lowest in the timeline.
function colourBlocks(by) {
  const key = COLOURINGS[by] ?? (() => "");
  for (const block of blocks) block.colour = PALETTE.length;
  const all = [...groupBy(blocks.filter(key), key)].map(([name, members]) => (
    { name, members, area: sum(members, (b) => b.bytes * (b.until - b.since)) }));
  const rank = (family) => (by === "role" ? Object.keys(ROLE_COLOURS).indexOf(family.name)
    : -family.area / sum(family.members, (b) => b.bytes));
  const chosen = all.sort((a, b) => b.area - a.area).slice(0, PALETTE.length)
    .map((family) => ({ ...family, rank: rank(family) })).sort((a, b) => a.rank - b.rank);
  chosen.forEach((family, index) => {
    family.colour = by === "role" ? ROLE_COLOURS[family.name] : index;
    for (const block of family.members) block.colour = family.colour;
  });
  return chosen;
}

// The map leaves out the addresses that were never used: `offset` counts only the others.
const mapped = [...blocks, ...holds, ...cells];
const bands = [];
for (const { address, bytes } of [...mapped].sort((a, b) => a.address - b.address)) {
  const last = bands.at(-1);
  if (last && address <= last.end) last.end = Math.max(last.end, address + bytes);
  else bands.push({ address, end: address + bytes, offset: last ? last.offset + last.end - last.address : 0 });
}
const mapBytes = sum(bands, (band) => band.end - band.address) || 1;
const placed = [...mapped, ...views, ...backings, ...notes];
for (const item of placed) {
  const band = bands[locate(bands, item.address, (b) => b.address)];
  const inside = band && band.address <= item.address && item.address < band.end;
  item.offset = inside ? band.offset + item.address - band.address : NaN;
}

// ---- What the reader has chosen

const state = {
  byTime: true, x: [0, 1], y: [0, mapBytes], moment: peak.tick, query: "", hovered: null, selection: null,
  families: [], tab: "blocks", sort: { column: 0, descending: true },
};
const axisOf = (tick) => (state.byTime ? timeOf(tick) : tick);
const tickOf = (x) => Math.floor(state.byTime ? interpolate(x, "time", "tick") : x);
const wholeX = () => [axisOf(points[0].tick), Math.max(axisOf(points.at(-1).tick), axisOf(points[0].tick) + 1)];

function setAxis(byTime) {
  state.byTime = byTime;
  for (const item of placed) [item.from, item.to] = [axisOf(item.since), axisOf(item.until)];
  state.x = wholeX();
}

// Imports and loading can take most of a short run, so the page opens on its steps.
function showSteps() {
  const [low, high] = wholeX();
  const start = data.steps.length ? axisOf(data.steps[0][0]) : low;
  if (start - low < (high - low) / 10) return;
  const margin = (high - start) / 50;
  state.x = within([low, high], start - margin, high - start + margin);
  if (peak.tick >= data.steps[0][0]) return;
  const inSteps = points.filter((p) => p.tick >= data.steps[0][0]);
  state.moment = inSteps.reduce((a, b) => (b.live > a.live ? b : a)).tick;
}

function setColouring(by) {
  state.families = colourBlocks(by);
  byId("colouring").value = by;
  fillTable();
  redraw();
}

function showAll() {
  [state.x, state.y] = [wholeX(), [0, mapBytes]];
  redraw();
}

// The range of `width` from `start`, kept within `whole`.
function within([low, high], start, width) {
  width = clamp(width, Math.min(4, high - low), high - low);
  start = clamp(start, low, high - width);
  return [start, start + width];
}

function chooseMoment(tick) {
  state.moment = clamp(tick, points[0].tick, points.at(-1).tick - 1);
  const [x, width] = [axisOf(state.moment), state.x[1] - state.x[0]];
  if (x < state.x[0] || x > state.x[1]) state.x = within(wholeX(), x - width / 2, width);
  fillTable();
  redraw();
}

function search(query) {
  state.query = query = query.trim().toLowerCase();
  const has = (text) => text.toLowerCase().includes(query);
  const inStack = frames.map((frame, id) => id > 0 && (has(frame.text) || has(frame.brief)));
  const stackHas = (id) => id > 0 && (inStack[id] || stackHas(frames[id].caller));
  for (const item of [...blocks, ...notes]) {
    item.matches = !query || stackHas(item.stack) ||
      [item.tensor, item.owner, item.op, item.type, item.source, item.reason ?? "", item.node, item.role, item.module,
        folded(item.module), item.stream && `stream ${item.stream}`].some(has);
  }
  byId("matches").textContent = query ? count(blocks.filter((block) => block.matches).length, "block") : "";
  fillTable();
  redraw();
}

// ---- Drawing

const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const colours = () => [...PALETTE, theme("other")];

// The scales between a canvas's pixels and the axes.
function plotOf(canvas) {
  const { clientWidth, clientHeight } = canvas;
  const [left, right, top] = [MARGIN.left, clientWidth - MARGIN.right, canvas.id === "map" ? 4 : 18];
  const bottom = clientHeight - (canvas.id === "map" ? 6 : 22);
  const [[x0, x1], [y0, y1]] = [state.x, state.y];
  return {
    left, right, top, bottom,
    px: (x) => left + ((x - x0) / (x1 - x0)) * (right - left),
    py: (y) => bottom - ((y - y0) / (y1 - y0)) * (bottom - top),
    x: (px) => x0 + ((px - left) / (right - left)) * (x1 - x0),
    y: (py) => y0 + ((bottom - py) / (bottom - top)) * (y1 - y0),
  };
}

function penOf(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

// Where an item is drawn, as [x, y, width, height], or null if it is out of sight.
function boxOf(plot, item) {
  const [x0, x1] = [Math.max(plot.px(item.from), plot.left - 2), Math.min(plot.px(item.to), plot.right + 2)];
  const y0 = Math.max(plot.py(item.offset + item.bytes), plot.top - 2);
  const y1 = Math.min(plot.py(item.offset), plot.bottom + 2);
  return x0 <= x1 && y0 <= y1 ? [x0, y0, Math.max(x1 - x0, 0.7), Math.max(y1 - y0, 0.7)] : null;
}

function* marks(low, high, wanted, base) {
  const rough = (high - low) / wanted;
  const unit = base ** Math.floor(Math.log(rough) / Math.log(base));
  const step = Math.max(1, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.99));
  for (let i = Math.ceil(low / step), n = 0; i * step <= high && n < 50; ++i, ++n) yield i * step;
}

function line(pen, ...corners) {
  pen.beginPath();
  for (const corner of corners) pen.lineTo(...corner);
  pen.stroke();
}

// Labels the vertical axis, and keeps further drawing inside the plot.
function drawByteAxis(pen, plot, [low, high], py) {
  Object.assign(pen, { fillStyle: theme("faint"), strokeStyle: theme("panel"), textAlign: "right" });
  for (const bytes of marks(low, high, Math.max(2, (plot.bottom - plot.top) / 32), 2)) {
    pen.fillText(formatBytes(bytes).replace(/\.00/, ""), plot.left - 6, clamp(py(bytes), 6, plot.bottom));
    line(pen, [plot.left, py(bytes)], [plot.right, py(bytes)]);
  }
  pen.textAlign = "left";
  pen.beginPath();
  pen.rect(plot.left, 0, plot.right - plot.left, plot.bottom);
  pen.clip();
}

function drawMoment(pen, plot) {
  const x = plot.px(axisOf(state.moment));
  Object.assign(pen, { strokeStyle: theme("accent"), lineWidth: 1.5, globalAlpha: 1 });
  line(pen, [x, plot.top], [x, plot.bottom]);
}

// Each column of pixels shows the fullest moment that it covers, so that no peak is lost.
function timelineColumns(plot) {
  const columns = [];
  for (let px = plot.left; px < plot.right; ++px) {
    const [first, last] = [px, px + 1].map((edge) => tickOf(plot.x(edge)));
    let best = { ...pointAt(Math.min(first, points.at(-1).tick - 1)), tick: first };
    for (let i = locate(points, first, (p) => p.tick); i < points.length && points[i].tick <= last; ++i) {
      if (points[i].live > best.live) best = points[i];
    }
    columns.push(first <= peak.tick && peak.tick <= last ? peak : { ...best, tick: best.fullest ?? best.tick });
  }
  return columns;
}

function drawTimeline() {
  const [plot, pen] = [plotOf(byId("timeline")), penOf(byId("timeline"))];
  Object.assign(pen, { fillStyle: theme("faint"), textAlign: "center" });
  for (const x of marks(...state.x, (plot.right - plot.left) / 110, 10)) {
    pen.fillText(state.byTime ? formatTime(x, 9) : x.toLocaleString("en"), plot.px(x), plot.bottom + 12);
  }
  const columns = timelineColumns(plot);
  const most = columns.reduce((high, column) => Math.max(high, column.held, column.resident), 1) * 1.04;
  const py = (bytes) => plot.bottom - (bytes / most) * (plot.bottom - plot.top);
  drawByteAxis(pen, plot, [0, most], py);

  const ticks = [-Infinity, ...columns.map((column) => column.tick)];
  // A snapshot's blocks that have no owner are mostly older than its history, so they lie lowest.
  const [rest, lowest, fills] = [PALETTE.length, PALETTE.length + 1, colours()];
  const changes = Array.from({ length: lowest + 1 }, () => new Float64Array(ticks.length));
  for (const block of blocks) {
    if (!block.matches) continue;
    const layer = summary.device && block.colour === rest && !block.owner ? lowest : block.colour;
    changes[layer][locate(ticks, block.since - 1)] += block.bytes;
    changes[layer][locate(ticks, block.until - 1)] -= block.bytes;
  }
  const fillColumns = (from, to) => columns.forEach((_, i) => (
    pen.fillRect(plot.left + i, py(to[i]), 1, py(from[i]) - py(to[i]))));
  let floor = columns.map(() => 0);
  Object.assign(pen, { fillStyle: theme("other"), globalAlpha: state.query ? 0.3 : 0.7 });
  fillColumns(floor, columns.map((column) => column.live));
  for (const layer of [lowest, ...state.families.map((family) => family.colour), rest]) {
    let bytes = 0;
    const ceiling = floor.map((below, i) => Math.min(below + (bytes += changes[layer][i]), columns[i].live));
    Object.assign(pen, { fillStyle: fills[layer] ?? fills[rest], globalAlpha: 1 });
    fillColumns(floor, ceiling);
    floor = ceiling;
  }
  pen.strokeStyle = theme("ink");
  if (summary.peak_held_bytes !== null) line(pen, ...columns.map((column, i) => [plot.left + i, py(column.held)]));
  pen.setLineDash([5, 3]);
  line(pen, ...columns.map((column, i) => [plot.left + i, py(column.resident || NaN)]));
  pen.setLineDash([]);
  pen.strokeStyle = theme("alert");
  for (const note of notes.filter(({ kind }) => kind === FAILURE)) {
    line(pen, [plot.px(note.from), plot.top], [plot.px(note.from), plot.bottom]);
  }

  Object.assign(pen, { fillStyle: theme("faint"), strokeStyle: theme("faint") });
  let labelledTo = -Infinity;
  for (const [tick, step] of data.steps) {
    const x = plot.px(axisOf(tick));
    if (x < labelledTo) continue;
    line(pen, [x, 2], [x, plot.top]);
    pen.fillText(`step ${step}`, x + 4, 9);
    labelledTo = x + 80;
  }
  drawMoment(pen, plot);
  if (state.selection) {
    Object.assign(pen, { fillStyle: theme("accent"), globalAlpha: 0.2 });
    pen.fillRect(state.selection[0], plot.top, state.selection[1] - state.selection[0], plot.bottom - plot.top);
  }
}

function drawBlocks(pen, visible) {
  const [fills, edge] = [colours(), theme("page")];
  const roomy = [];
  for (const members of groupBy(blocks, (block) => 2 * block.colour + block.matches).values()) {
    Object.assign(pen, { fillStyle: fills[members[0].colour], globalAlpha: members[0].matches ? 1 : DIMMED });
    visible(members, (block, box) => {
      pen.fillRect(box[0], box[1], box[2], box[3]);
      if (box[2] >= 4 && box[3] >= 3) roomy.push(block);
    });
  }
  visible(roomy, (block, [x, y, width, height]) => {
    pen.globalAlpha = block.matches ? 1 : DIMMED;
    // The tensors of a chain are not parted by an edge, and an arrow leads into each.
    pen.fillStyle = edge;
    pen.fillRect(x, y, width, 0.6);
    if (!block.isForward) pen.fillRect(x, y, 0.6, height);
    pen.fillStyle = "#10151c";
    const arrow = Math.min(4, height / 2);
    if (block.isForward) {
      pen.beginPath();
      for (const [dx, dy] of [[0, -1], [1.3, 0], [0, 1]]) pen.lineTo(x + dx * arrow, y + height / 2 + dy * arrow);
      pen.fill();
    }
    if (width < 64 || height < 13) return;
    const [name, room] = [block.tensor || block.module || block.what || block.owner, Math.floor((width - 14) / 6.2)];
    pen.fillText(name.length > room ? `\u2026${name.slice(1 - room)}` : name, x + 8, y + height / 2, width - 10);
  });
}

function drawNotes(pen, visible) {
  const [alert, ink] = [theme("alert"), theme("ink")];
  visible(notes, (note, [x, top, , height]) => {
    if (!note.matches || height < 3) return;
    const y = top + height / 2;
    Object.assign(pen, { fillStyle: alert, strokeStyle: ink });
    pen.beginPath();
    if (note.kind === REFUSAL) {
      pen.arc(x, y, 2.5, 0, 2 * Math.PI);
      pen.stroke();
    } else {
      for (const [dx, dy] of [[-4, 0], [0, -4], [4, 0], [0, 4]]) pen.lineTo(x + dx, y + dy);
      pen.fill();
    }
  });
}

let mapImage = null;  // Without the hovered item, so that hovering need not draw every block again.

function drawMap() {
  const canvas = byId("map");
  const [plot, pen] = [plotOf(canvas), penOf(canvas)];
  const visible = (items, paint) => items.forEach((item) => {
    const box = boxOf(plot, item);
    if (box) paint(item, box);
  });
  drawByteAxis(pen, plot, state.y, plot.py);
  pen.fillStyle = theme("panel");
  visible(holds, (_, box) => pen.fillRect(...box));
  pen.fillStyle = theme("other");
  visible(cells, (cell, box) => {
    pen.globalAlpha = clamp(cell.density, 0.15, 0.8) * (state.query ? 0.3 : 1);
    pen.fillRect(...box);
  });
  drawBlocks(pen, visible);
  Object.assign(pen, { strokeStyle: theme("ink"), globalAlpha: 0.7 });
  visible(views, (view, [x, y, , height]) => {
    if (view.isJoin && height > 4) line(pen, [x + 3, y], [x, y], [x, y + height], [x + 3, y + height]);
  });
  pen.setLineDash([3, 3]);
  visible([...backings, ...views.filter((view) => !view.isJoin)], (_, box) => {
    if (box[2] > 4 && box[3] > 4) pen.strokeRect(...box);
  });
  pen.setLineDash([]);
  pen.globalAlpha = 1;
  drawNotes(pen, visible);
  drawMoment(pen, plot);
  mapImage = element("canvas", { width: canvas.width || 1, height: canvas.height || 1 });
  if (canvas.width && canvas.height) mapImage.getContext("2d").drawImage(canvas, 0, 0);
}

function drawHovered() {
  if (!mapImage) return;
  const canvas = byId("map");
  const [plot, pen, item] = [plotOf(canvas), penOf(canvas), state.hovered];
  pen.drawImage(mapImage, 0, 0, canvas.clientWidth, canvas.clientHeight);
  Object.assign(pen, { strokeStyle: theme("ink"), lineWidth: 2 });
  for (const part of item?.members ?? (allocations.has(item?.born) ? chainOf(item) : [item])) {
    const box = part && boxOf(plot, part);
    if (box) pen.strokeRect(...box);
  }
}

let pendingFrame = 0;

function draw() {
  cancelAnimationFrame(pendingFrame);
  pendingFrame = 0;
  drawTimeline();
  drawMap();
  drawHovered();
}

function redraw() {
  pendingFrame ||= requestAnimationFrame(draw);
}

// ---- Words

function describeMoment(tick) {
  const { live, held } = pointAt(tick);
  const bound = isExact || tick === peak.tick ? "" : "up to ";
  const when = summary.seconds === null ? `event ${tick}` : formatTime(timeOf(tick));
  return `${tick === peak.tick ? "At the peak, " : "At "}${when}: ${bound}${formatBytes(live)} live` +
    `${summary.peak_held_bytes === null ? "" : `, ${formatBytes(held)} held`}`;
}

const bytesAt = (members, tick) => sum(members, (b) => (b.since <= tick && tick < b.until ? b.bytes : 0));

function describeLayers(tick) {
  const layers = state.families.map(({ name, members }) => [bytesAt(members, tick), name]).filter(([bytes]) => bytes);
  return [describeMoment(tick), ...layers.reverse().map(([bytes, name]) => `${formatBytes(bytes)}  ${name}`)].join("\n");
}

function describeStack(stack) {
  const calls = [];
  for (let id = stack; id; id = frames[id].caller) calls.push(`  ${frames[id].text}`);
  return calls.length > 16 ? [...calls.slice(0, 8), "  \u2026", ...calls.slice(-8)] : calls;
}

function describe(item) {
  if (item.merged) return `${count(item.merged, "small or brief block")}, merged`;
  const made = item.owner && `${item.owner}${item.op ? ` (${item.op})` : ""}`;
  if (item.members) return `${count(item.members.length, "block")}. The largest:\n${describe(item.members[0])}`;
  const lines = [item.tensor || item.owner || "A block", `${formatBytes(item.bytes)}  ${item.type}`];
  if (item.tensor && made) lines.push(`Made by ${made}`);
  else if (item.op) lines.push(`Made by ${item.op}`);
  const facts = [item.role, item.module && `in ${item.module}`, item.node !== item.owner && item.node,
    COLOURINGS.stream && `stream ${item.stream}`].filter(Boolean);
  if (facts.length) lines.push(facts.join(", "));
  if (item.kind === COPY) lines.push(item.source ? `Copied from ${item.source}: ${item.reason}` : "A copy");
  else if (item.kind === REFUSAL) lines.push(`Not written over ${item.source}: ${item.reason}`);
  else if (item.kind === FAILURE) lines.push("This allocation failed");
  else if (!allocations.has(item.born)) lines.push(item.isJoin ? "A join: no copy" : `A slice of ${item.source}`);
  else {
    const [from, to] = [timeOf(item.since), timeOf(item.until)];
    lines.push(`${PLACES[item.place]}, 0x${item.address.toString(16)}${item.step < 0 ? "" : `, step ${item.step}`}`,
      `Live from ${formatTime(from)} ${item.until === points.at(-1).tick ? "to the end" : `for ${formatTime(to - from)}`}`);
    if (item.backingBytes) {
      lines.push(`At ${formatBytes(item.address - item.backing)} in a backing of ${formatBytes(item.backingBytes)}`);
    }
    const chain = [...new Set(chainOf(item).map((link) => link.tensor))];
    if (chain.length > 1) lines.push(`In place: ${chain.slice(0, 12).join(" \u2192 ")}${chain[12] ? " \u2026" : ""}`);
    for (const note of notes.filter((n) => n.step === item.step && n.tensor === item.tensor && n.tensor).slice(0, 4)) {
      lines.push(`${note.kind === COPY ? "Copied from" : "Not written over"} ${note.source}: ${note.reason}`);
    }
  }
  return [...lines, ...describeStack(item.stack)].join("\n");
}

function showTip(event, text) {
  const tip = Object.assign(byId("tip"), { textContent: text, hidden: !text });
  tip.style.left = "0";
  const beside = (at, size, room) => `${Math.max(0, at + 14 + size < room ? at + 14 : at - 14 - size)}px`;
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth);
}

function hover(event, item) {
  showTip(event, item ? describe(item) : "");
  if (item === state.hovered) return;
  state.hovered = item;
  drawHovered();
}

// ---- The table

const liveBlocks = () => blocks.filter((b) => b.matches && b.since <= state.moment && state.moment < b.until);
const notesOf = (kind) => notes.filter((note) => note.matches && note.kind === kind);
const UNNAMED = summary.device ? "(no stack, or from before the history)" : "(no node or stack)";

// One row for the items that have the same key. It stands for the largest.
const merged = (items, key) => [...groupBy(items, key).values()].map((members) => {
  if (members.length === 1) return members[0];
  members.sort((a, b) => b.bytes - a.bytes);
  return { ...members[0], members, bytes: sum(members, (item) => item.bytes) };
});

// A parameter goes by its name, another tensor of PyTorch's by its module, and the rest by who made them.
const nameOf = (row) => (row.role && folded(row.tensor || row.module)) || row.owner || row.tensor || UNNAMED;
const alike = (row) => (row.tensor && !row.role && row.until > row.since ? row  // A model's tensors all differ.
  : [nameOf(row), row.owner, row.what, row.role, row.reason].join("\n"));

const SIZE = { title: "Size", width: 88, value: (row) => row.bytes, show: formatBytes };
const COUNT = { title: "Count", width: 62, value: (row) => row.members?.length ?? 1, show: String };
const NAME = { title: summary.roles ? "Tensor, module or line" : "Node or line", value: nameOf, swatch: true };
const NOTE_COLUMNS = [SIZE, { ...NAME, swatch: false }, { title: "Why", value: (row) => row.reason || row.what }, COUNT];
const TABS = {
  blocks: {
    rows: () => merged(liveBlocks(), alike),
    columns: [SIZE, NAME, { title: "What", width: 150, value: (row) => row.what }, COUNT],
  },
  owners: {
    rows: () => merged(liveBlocks(), (block) => block.owner),
    columns: [SIZE, { title: "Node or line", value: (row) => row.owner || UNNAMED, swatch: true }, COUNT],
  },
  modules: {
    rows: () => merged(liveBlocks(), (block) => folded(block.module)),
    columns: [SIZE, { title: "Module", value: (row) => folded(row.module) || "(no module)" }, COUNT],
  },
  copies: { rows: () => merged(notesOf(COPY), alike), columns: NOTE_COLUMNS },
  refusals: { rows: () => merged(notesOf(REFUSAL), alike), columns: NOTE_COLUMNS },
};

function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = PALETTE[colour] ?? "var(--other)";
  return made;
}

// A long path wraps at its dots.
const breakable = (text) => text.split(/(?<=\.)/).flatMap((part) => [part, element("wbr")]);

function headerCell(column, index) {
  const cell = element("th", { className: column.show ? "number" : "", tabIndex: 0 }, column.title);
  const { sort } = state;
  if (column.width) cell.style.width = `${column.width}px`;
  if (index === sort.column) cell.setAttribute("aria-sort", sort.descending ? "descending" : "ascending");
  cell.onclick = () => {
    state.sort = { column: index, descending: index === sort.column ? !sort.descending : Boolean(column.show) };
    fillTable();
  };
  cell.onkeydown = (event) => { if (event.key === "Enter") cell.click(); };
  return cell;
}

function zoomTo(row) {
  if (row.members) return search(byId("search").value = TABS[state.tab].columns[1].value(row).replace(/^\(no .*/, ""));
  const width = (row.to - row.from) * 3 || (state.x[1] - state.x[0]);
  state.x = within(wholeX(), (row.from + row.to - width) / 2, width);
  if (row.offset >= 0) state.y = within([0, mapBytes], row.offset - 3 * row.bytes, 7 * row.bytes);
  return row.reason === undefined ? redraw() : chooseMoment(row.since);
}

function fillLegend() {
  const amount = (members) => element("span", { className: "faint" }, ` ${formatBytes(bytesAt(members, state.moment))}`);
  const rest = blocks.filter((block) => block.colour === PALETTE.length);
  const prefix = byId("colouring").value === "stream" ? "stream " : "";
  byId("legend").replaceChildren(
    ...state.families.map(({ name, members, colour }) => element("button", {
      onclick: () => search(byId("search").value = byId("search").value === prefix + name ? "" : prefix + name),
    }, swatch(colour), prefix + name.slice(-48), amount(members))),
    rest.length ? element("span", {}, swatch(PALETTE.length), "the rest", amount(rest)) : "",
    summary.peak_held_bytes === null ? "" : element("span", {}, "\u2014 held"),
    summary.peak_resident_bytes === null ? "" : element("span", {}, "- - resident"));
}

function fillTable() {
  fillLegend();
  const { columns } = TABS[state.tab];
  if (state.sort.column >= columns.length) state.sort = { column: 0, descending: true };
  const { value } = columns[state.sort.column];
  const rows = TABS[state.tab].rows().sort((a, b) => (
    (Number(value(a) > value(b)) - Number(value(a) < value(b))) * (state.sort.descending ? -1 : 1)));
  for (const button of byId("tabs").children) button.setAttribute("aria-pressed", button.value === state.tab);
  byId("caption").textContent = `${columns === NOTE_COLUMNS ? "In the whole report" : describeMoment(state.moment)}. ` +
    `${count(rows.length, "row")}, ${formatBytes(sum(rows, (row) => row.bytes))}` +
    `${rows.length > MAX_ROWS ? `; the first ${MAX_ROWS} are listed` : ""}.`;
  byId("head").replaceChildren(...columns.map(headerCell));
  byId("rows").replaceChildren(...rows.slice(0, MAX_ROWS).map((row) => element("tr", {
    onpointermove: (event) => hover(event, row),
    onpointerleave: (event) => hover(event, null),
    onclick: () => zoomTo(row),
  }, ...columns.map((column) => element("td", { className: column.show ? "number" : "" },
    column.swatch ? swatch(row.colour) : "", ...(column.show ? [column.show(column.value(row))] : breakable(column.value(row))))))));
}

// ---- The pointer

// Marks come first, then views, which lie on top of their blocks.
function itemAt(px, py) {
  const plot = plotOf(byId("map"));
  const under = (items, slack, narrow = (box) => box) => items.findLast((item) => {
    const box = boxOf(plot, item);
    if (!box) return false;
    const [x, y, width, height] = narrow(box);
    return x - slack <= px && px <= x + width + slack && y - slack <= py && py <= y + height + slack;
  });
  return under(notes, 4, ([x, y, , height]) => [height < 3 ? NaN : x, y + height / 2, 0, 0]) ??
    under(views, 2, ([x, y, , height]) => [x, y, 0, height]) ??
    under(blocks, 0) ?? under(blocks, 2) ?? under(cells, 0) ?? null;
}

function listen(canvas) {
  const isMap = canvas.id === "map";
  const tickUnder = (event) => {
    const plot = plotOf(canvas);
    if (isMap) return tickOf(plot.x(event.offsetX));
    return timelineColumns(plot)[Math.floor(clamp(event.offsetX, plot.left, plot.right - 1)) - plot.left].tick;
  };
  let drag = null;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    drag = { px: event.offsetX, py: event.offsetY, plot: plotOf(canvas), x: state.x, y: state.y, moved: false };
  };
  canvas.onpointermove = (event) => {
    const { offsetX: px, offsetY: py } = event;
    if (!drag) return isMap ? hover(event, itemAt(px, py)) : showTip(event, describeLayers(tickUnder(event)));
    drag.moved ||= Math.hypot(px - drag.px, py - drag.py) > 3;
    if (!drag.moved) return undefined;
    const { plot, x, y } = drag;
    if (isMap) {
      state.x = within(wholeX(), x[0] + plot.x(drag.px) - plot.x(px), x[1] - x[0]);
      state.y = within([0, mapBytes], y[0] + plot.y(drag.py) - plot.y(py), y[1] - y[0]);
    } else {
      state.selection = [Math.min(px, drag.px), Math.max(px, drag.px)];
    }
    hover(event, null);
    return redraw();
  };
  canvas.onpointerup = (event) => {
    if (state.selection) {
      const [from, to] = state.selection.map(drag.plot.x);
      state.x = within(wholeX(), from, to - from);
    } else if (drag && !drag.moved) {
      chooseMoment(tickUnder(event));
    }
    drag = state.selection = null;
    redraw();
  };
  canvas.onpointerleave = (event) => hover(event, null);
  canvas.ondblclick = showAll;
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    const factor = Math.exp(clamp(event.deltaY || event.deltaX, -200, 200) / 400);
    const zoom = (whole, [low, high], at) => within(whole, at - (at - low) * factor, (high - low) * factor);
    const plot = plotOf(canvas);
    if (isMap && event.shiftKey) state.y = zoom([0, mapBytes], state.y, plot.y(event.offsetY));
    else state.x = zoom(wholeX(), state.x, plot.x(event.offsetX));
    redraw();
  }, { passive: false });
}

// ---- Start

const titleOf = ({ trace, device }) => `${trace.split("/").pop()}${device ? `, ${device}` : ""}`;
const knownBytes = (bytes) => (bytes === null ? "unknown" : formatBytes(bytes));

function describeFailure(failure) {
  const cause = failure.cause && ` The cause is ${failure.cause === "live" ? "live bytes" : failure.cause}: ` +
    `${formatBytes(failure.idle_bytes)} was reserved but idle.`;
  return `Out of memory: an allocation of ${formatBytes(failure.last_bytes)} failed, with ` +
    `${formatBytes(failure.live_bytes)} live${failure.last_in && `, at ${failure.last_in}`}.${cause ?? ""}`;
}

function fillHeader() {
  document.title = `${titleOf(summary)}: aliquot memory report`;
  Object.assign(byId("title"), { textContent: titleOf(summary), title: summary.trace });
  const figures = [
    [formatBytes(peak.live), "live at the peak"],
    [knownBytes(summary.peak_held_bytes), "most held"],
    ...(summary.device ? [] : [[knownBytes(summary.peak_resident_bytes), "most resident"]]),
    [summary.seconds ? formatTime(summary.seconds * 1e9, 3) : "", count(summary.steps, "step")],
    [summary.events.toLocaleString("en"), "events"],
  ];
  byId("title").after(...figures.map(([value, meaning]) => element("span", {}, element("b", {}, value), ` ${meaning}`)));
  const notices = [
    summary.truncated && "The trace is truncated: it was cut off, and is shown up to its last whole record.",
    summary.failures && describeFailure(summary.failures),
    summary.remark,
    cells.length && `${count(sum(cells, (cell) => cell.merged), "small or brief block")} merged into grey ` +
      "and left out of the tables. For all of them, make a report of fewer --steps or less --time.",
    data.noteCount > notes.length && `Only the largest ${notes.length} copies and refusals are shown.`,
  ].filter(Boolean);
  Object.assign(byId("notice"), { textContent: notices.join("\n"), hidden: !notices.length });
}

function fillProcesses() {
  byId("processes").hidden = recordings.length < 2;
  byId("processes").append(...recordings.map((recording, index) => {
    const button = element("button", { onclick: () => { location.hash = index; } },
      `${titleOf(recording.summary)}: ${formatBytes(recording.summary.peak_bytes)}`);
    button.setAttribute("aria-pressed", recording === data);
    return button;
  }));
  onhashchange = () => location.reload();
}

function fillResident() {
  const process = summary.process_at_peak;
  byId("resident").hidden = !process;
  if (!process) return;
  const parts = Object.entries({
    live: "live", idle: "idle", mapped: "mapped weights", foreign: "in other allocators", shared: "shared", rest: "code and the rest",
  }).filter(([key]) => process[`${key}_bytes`]).map(([key, meaning]) => `${formatBytes(process[`${key}_bytes`])} ${meaning}`);
  const untouched = process.untouched_bytes ? ` \u2212 ${formatBytes(process.untouched_bytes)} untouched` : "";
  byId("resident").append(element("b", {}, `${formatBytes(process.resident_bytes)} resident at the peak`),
    element("span", { className: "faint" }, ` = ${parts.join(" + ")}${untouched}`));
}

function fillAdvice() {
  byId("advice").hidden = !summary.savings.length;
  byId("advice").append(...summary.savings.map(({ bytes, line: where, finding, change }) => element("p", {
    title: where,
    onclick: () => search(byId("search").value = where.split("/").pop().split(" (")[0]),
  }, element("b", {}, `\u2212${formatBytes(bytes)}`), element("span", {}, `${change} `,
    element("span", { className: "faint" }, `${where.split("/").pop()}${where && ": "}${finding}`)))));
}

function fillChoices() {
  const names = Object.keys(COLOURINGS);
  byId("colouring").append(...names.map((name) => element("option", { value: name }, name)));
  byId("colouring").parentElement.hidden = names.length < 2;
  // A model's steps are about where tensors lie, and a program's about how much there is.
  const isProgram = Boolean(summary.device || COLOURINGS.line);
  const absent = { modules: !COLOURINGS.module, copies: summary.copied_bytes === null, refusals: !notesOf(REFUSAL).length };
  for (const button of byId("tabs").children) button.hidden = absent[button.value];
  byId("sharing").hidden = isProgram;
  if (isProgram) byId("timeline").style.flexGrow = 3.4;
  return names[0];
}

fillHeader();
fillProcesses();
fillResident();
fillAdvice();
listen(byId("timeline"));
listen(byId("map"));
byId("search").oninput = (event) => search(event.target.value);
byId("axis").onchange = (event) => {
  setAxis(event.target.value === "time");
  redraw();
};
byId("colouring").onchange = (event) => setColouring(event.target.value);
byId("peak").onclick = () => chooseMoment(peak.tick);
byId("reset").onclick = showAll;
for (const button of byId("tabs").children) {
  button.onclick = () => {
    state.tab = button.value;
    fillTable();
  };
}
new ResizeObserver(draw).observe(byId("map"));  // Also draws the first picture.
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
byId("axis").value = summary.seconds ? "time" : "events";
setAxis(Boolean(summary.seconds));
showSteps();
setColouring(fillChoices());
