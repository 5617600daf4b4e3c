// The profile's page: its figures, its table, and what ties the plots to that.

const isTimed = data.seconds != null, hasRoofline = data.roofline != null;
const FAMILIES = ["matmul", "conv", "winograd", "depthwise", "attention", "reduce", "map"];
const { kernels } = data;

for (const kernel of kernels) {
  // A chain takes the colour of its heaviest kind of link.
  const links = kernel.name.split("+");
  const has = (family) => links.some((link) => link.startsWith(family));
  kernel.family = ["attention", "winograd", "depthwise", "conv", ...FAMILIES].find(has) ?? "other";
  for (const position of kernel.positions) Object.assign(data.places[position], { kernel, launches: [] });
}
const coloured = (family) => ({ style: `--colour:var(--${family})` });

const launches = data.launches.map(([position, stream, start, duration, tiles, spans]) => {
  const place = data.places[position];
  spans = spans.map(([thread, tiles, start, duration]) => ({ thread, tiles, start, end: start + duration }));
  const launch = { kernel: place.kernel, place, stream, start, end: start + duration, tiles, spans };
  place.launches.push(launch);
  return launch;
});
if (!isTimed) Object.values(data.places).forEach((place, k) => place.launches.push({ start: k, end: k + 1 }));
// A tensor that another is written over gives up its place when that kernel starts.
const written = new Set(data.buffers.map((x) => `${x.first} ${x.offset}`));
const stays = data.buffers.flatMap((buffer) => {
  const until = buffer.last > buffer.first && written.has(`${buffer.last} ${buffer.offset}`) ? "start" : "end";
  const [first, last] = [buffer.first, buffer.last].map((position) => data.places[position].launches);
  return first.slice(0, last.length).map(({ start }, k) => ({ ...buffer, start, end: last[k][until] }));
});

function someNodes(nodes) {
  return nodes.length > 2 ? `${nodes[0]} and ${nodes.length - 1} more` : nodes.join(", ");
}

// ---- Pointing at a kernel lights it everywhere ----

const marks = new WeakMap();

function light(wanted) {
  for (const shape of document.querySelectorAll(".mark"))
    shape.classList.toggle("dim", wanted != null && marks.get(shape) !== wanted);
  for (const kernel of kernels) kernel.row.classList.toggle("lit", kernel === wanted);
}

function lights(element, kernel) {
  element.addEventListener("pointerenter", () => light(kernel));
  element.addEventListener("pointerleave", () => light());
}

function mark(shape, kernel, lines = () => overview(kernel)) {
  filled(shape, coloured(kernel.family), []).classList.add("mark");
  marks.set(shape, kernel);
  lights(withTip(shape, () => [kernel.name, ...lines()]), kernel);
}

function overview(kernel) {
  return [
    `${time(kernel.seconds)} in ${plural(kernel.calls, "call")}, ${percent(kernel.share, 1)} of the run`,
    `${digits(kernel.flops_per_second / 1e9)} GFLOP/s and ${digits(kernel.bytes_per_second / 1e9)} GB/s`,
    `${percent(kernel.roofline)} of the roofline, bound by ${kernel.bound}`,
    someNodes(kernel.nodes),
  ];
}

// ---- The table ----

function named(name, kernel) {
  const parts = name.split(/(?=\+)/).map((part) => [html("wbr", {}), part]);
  const words = html("span", {}, html("code", {}, parts), html("small", {}, someNodes(kernel.nodes)));
  return html("span", { class: "name" }, html("span", { class: "swatch" }), words);
}

function metricColumn({ name, unit, basis }) {
  const formats = { "%": (x) => percent(x / 100, 1), s: (x) => time(x), "B/s": (x) => `${bytes(x)}/s` };
  const count = (x) => x.toLocaleString("en", { maximumFractionDigits: x < 100 ? 2 : 0 });
  return { title: name, basis, value: (x) => x.metrics[name]?.avg, show: formats[unit] ?? count };
}

const reasons = (kernel) => [...new Set(kernel.unfused.flatMap((why) => why.split("; ")))];
const giga = (rate) => digits(rate / 1e9);
const seconds = (value) => time(value);
const timeColumns = [
  { title: "Time(%)", basis: "measured", sorted: "descending", value: (x) => x.share,
    show: (share) => [percent(share, 1), bar(share / kernels[0].share)] },
  { title: "Time", basis: "measured", value: (x) => x.seconds, show: seconds },
  { title: "Avg", basis: "measured", value: (x) => x.launch_seconds.avg, show: seconds },
  { title: "GFLOP/s", basis: "count computed", value: (x) => x.flops_per_second, show: giga },
  { title: "GB/s", basis: "count computed", value: (x) => x.bytes_per_second, show: giga },
  { title: "Roofline", value: (x) => x.roofline, show: (share) => [percent(share), bar(share)] },
  { title: "Bound", words: true, value: (x) => x.bound },
];
const columns = [
  { title: "Name", words: true, value: (x) => x.name, show: named },
  { title: "Calls", value: (x) => x.calls },
  ...(isTimed ? timeColumns : []),
  ...data.metrics.filter((offer) => offer.basis).map(metricColumn),
  { title: "Not fused further, because", words: true, value: (x) => x.unfused.join(),
    show: (_, kernel) => reasons(kernel).map((why) => html("span", { class: "why quiet" }, why)) },
];

function details(kernel) {
  return kernel.positions.map((position) => {
    const { nodes, config, unfused, launches } = data.places[position];
    const taken = isTimed && time(sum(launches.map((x) => x.end - x.start)));
    const facts = [taken, config, unfused && `stored because ${unfused}`].filter(Boolean);
    return html("li", {}, html("code", {}, nodes.join(", ")), html("small", {}, facts.join(" · ")));
  });
}

sortableTable("kernels", columns, kernels, (row, kernel) => {
  const cell = html("td", { class: "words", colspan: columns.length }, html("ul", {}, details(kernel)));
  kernel.details = html("tr", { class: "details", hidden: "", ...coloured(kernel.family) }, cell);
  kernel.row = filled(row, { tabindex: 0, ...coloured(kernel.family) }, []);
  const toggle = () => (kernel.details.hidden = !kernel.details.hidden);
  row.addEventListener("click", toggle);
  row.addEventListener("keydown", (event) => event.key === "Enter" && toggle());
  lights(row, kernel);
  return [row, kernel.details];
});

byId("filter").addEventListener("input", ({ target }) => {
  const wanted = target.value.toLowerCase();
  for (const kernel of kernels) {
    kernel.row.hidden = ![kernel.name, ...kernel.nodes].some((x) => x.toLowerCase().includes(wanted));
    kernel.details.hidden ||= kernel.row.hidden;
  }
});

// ---- The page ----

const total = (key) => sum(kernels.map(key));
const isCounted = isTimed && kernels.length > 0 && kernels.every((x) => x.flops != null);
showFigures([
  isTimed && ["One run", time(data.seconds)],
  ["Launches", total((x) => x.calls)],
  isCounted && ["GFLOP/s", giga(total((x) => x.flops) / data.seconds)],
  isCounted && hasRoofline && ["Of the roofline", percent(total((x) => x.roofline * x.seconds) / data.seconds)],
  stays.length > 0 && ["Arena", bytes(most(stays.map((x) => x.offset + x.bytes)))],
].filter(Boolean));
for (const family of [...FAMILIES, "other"].filter((x) => kernels.some((kernel) => kernel.family === x)))
  byId("legend").append(html("li", coloured(family), html("span", { class: "swatch" }), family));
byId("roofline-card").hidden = !hasRoofline;
byId("timeline-card").hidden = !isTimed;

const whole = [0, isTimed ? most([1e-8, ...launches.map((x) => x.end)]) : Object.keys(data.places).length];
let view = whole;

function zoom(...ends) {
  view = ends.length ? ends : whole;
  light();
  draw();
}

function draw() {
  if (isTimed) drawTimeline(launches, view, zoom);
  drawArena(stays, view, zoom, 190);
  if (hasRoofline) drawRoofline(kernels, Math.max(byId("timeline").offsetHeight + 232, 300));
}
drawAndRedraw(draw);
