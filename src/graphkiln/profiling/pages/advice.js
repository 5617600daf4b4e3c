// The adviser's page: throughput and latency by batch size.

const sizes = data.measurements;
const advised = sizes.find((x) => x.batch === data.batch);
const meets = (x) => data.max_latency == null || x.p99 <= data.max_latency;
const best = most(sizes.filter(meets).map((x) => x.throughput));
const colourOf = (x) => `--colour:var(--${x === advised ? "accent" : meets(x) ? "matmul" : "other"})`;
const rate = (value, round) => withUnit(value, [[1e6, "M"], [1e3, "k"], [1, ""]], round);

function batchChart(id, label) {
  const plot = chart(id, 290, label);
  const x = logarithmic(sizes[0].batch / 1.2, sizes.at(-1).batch * 1.3, plot.left, plot.right, 2);
  plot.across(x, String);
  return [plot, x];
}

// `range` gives the ends of each size's whisker.
function drawCurve(plot, x, y, value, range) {
  plot.add("polyline", { class: "curve", points: sizes.map((s) => [x(s.batch), y(value(s))]).join(" ") });
  for (const size of sizes) {
    const [cx, cy, style] = [x(size.batch), y(value(size)), colourOf(size)];
    const [y1, y2] = range(size).map(y), r = size === advised ? 5.5 : 3.5;
    const isPower = (size.batch & (size.batch - 1)) === 0;
    plot.add("line", { class: "whisker", style, x1: cx, x2: cx, y1, y2 });
    const box = { x: cx - r, y: cy - r, width: 2 * r, height: 2 * r, rx: isPower ? 0 : r };
    withTip(plot.add("rect", { class: "mark", style, ...box }), () => [
      `${data.axis} = ${size.batch}`,
      `${rate(size.throughput)} items a second`,
      `${time(size.median)} at the median, ${time(size.p99)} at the 99th percentile`,
      `${bytes(size.memory_bytes)} of memory`,
      data.steps.find((step) => step.after === size.batch)?.explanation,
    ]);
    if (size === advised) plot.text(cx, cy + 21, "middle", String(size.batch), { class: "accent" });
  }
}

function drawThroughput() {
  const [plot, x] = batchChart("throughput", "Throughput by batch size");
  const range = (s) => [-2, 2].map((k) => Math.max(s.throughput * (1 + k * s.error), 0));
  const y = linear(0, 1.1 * most(sizes.flatMap(range)), plot.bottom, plot.top);
  plot.upwards(y, rate);
  if (advised) {
    const height = y((1 - data.near_best) * best) - y(best);
    plot.add("rect", { class: "wash", x: plot.left, width: plot.right - plot.left, y: y(best), height });
    plot.text(plot.left + 6, y(best) - 5, "start", `within ${percent(data.near_best)} of the best`, { class: "accent" });
  }
  drawCurve(plot, x, y, (s) => s.throughput, range);
}

function drawLatency() {
  const [plot, x] = batchChart("latency", "Latency by batch size");
  const range = (s) => [s.median, s.p99];
  const all = [...sizes.flatMap(range), data.max_latency ?? sizes[0].median];
  const y = logarithmic(least(all) / 1.6, most(all) * 1.6, plot.bottom, plot.top);
  plot.upwards(y, time);
  if (data.max_latency != null) {
    const level = y(data.max_latency);
    plot.line("limit", plot.left, level, plot.right, level);
    plot.text(plot.left + 6, level - 5, "start", `limit ${time(data.max_latency, true)}`, { class: "accent" });
  }
  drawCurve(plot, x, y, (s) => s.median, range);
}

const highest = most(sizes.map((x) => x.throughput));
const columns = [
  { title: "Batch", sorted: "ascending", value: (x) => x.batch },
  { title: "Median", value: (x) => x.median, show: (x) => time(x) },
  { title: "p99", value: (x) => x.p99, show: (x) => time(x) },
  { title: "Items/s", value: (x) => x.throughput, show: (x) => [rate(x), bar(x / highest)] },
  { title: "Error", value: (x) => x.error, show: (x) => percent(x, 1) },
  { title: "Memory", value: (x) => x.memory_bytes, show: (x) => bytes(x) },
  { title: "Runs", value: (x) => x.runs },
];
sortableTable("sizes", columns, sizes, (row, size) => {
  const kind = size === advised ? "advised" : meets(size) ? "" : "slow";
  return [filled(row, { class: kind, style: colourOf(size) }, [])];
});

byId("recommendation").append(data.recommendation);
if (advised)
  showFigures([
    ["Batch", advised.batch],
    ["Items/s", rate(advised.throughput)],
    ["Median", time(advised.median)],
    ["99th percentile", time(advised.p99)],
    ["Memory", bytes(advised.memory_bytes)],
  ]);
drawAndRedraw(() => {
  drawThroughput();
  drawLatency();
});
