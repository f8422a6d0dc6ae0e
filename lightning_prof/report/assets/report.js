"use strict";
// Names come from the run, so they only ever reach the page through textContent and title.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const ms = (v) => (v == null ? "–" : v >= 1000 ? `${+(v / 1000).toPrecision(3)} s` : `${+v.toPrecision(3)} ms`);
const ROW_PX = 24;

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

const WHOLE_TICKS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

function chart(parent, options, series, yAxis = {}, xAxis = {}) {
  const line = () => ({ stroke: () => colour("line"), width: 1 });
  const axis = () => ({ stroke: () => colour("muted"), grid: line(), ticks: line() });
  const axes = [{ ...axis(), size: 30, ...xAxis }, { ...axis(), size: 62, ...yAxis }];
  const plot = new uPlot({ width: parent.clientWidth, axes, ...options }, series, parent);
  new ResizeObserver(() => {
    if (plot.width !== parent.clientWidth) plot.setSize({ width: parent.clientWidth, height: options.height });
  }).observe(parent);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false));
  return plot;
}

function drawMarks(plot, steps) {
  const { ctx, bbox } = plot, px = devicePixelRatio;
  const at = (step) => plot.valToPos(step, "x", true);
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, 0, bbox.width, bbox.top + bbox.height);
  ctx.clip();
  ctx.font = `${11 * px}px system-ui`;
  ctx.textAlign = "left";
  ctx.textBaseline = "top";
  ctx.fillStyle = ctx.strokeStyle = colour("muted");
  ctx.lineWidth = px;
  ctx.setLineDash([4 * px, 4 * px]);
  let last = -Infinity;
  for (const [epoch, step] of steps.epochs) {
    if (at(step) - last < 70 * px) continue;
    last = at(step);
    ctx.stroke(new Path2D(`M${last} ${bbox.top}v${bbox.height}`));
    ctx.fillText(`epoch ${epoch}`, last + 4 * px, bbox.top + 2 * px);
  }
  for (const [start, count, tool] of steps.captures) {
    ctx.globalAlpha = 0.2;
    ctx.fillRect(at(start), bbox.top, Math.max(at(start + count) - at(start), 2 * px), bbox.height);
    ctx.globalAlpha = 1;
    ctx.fillText(tool, at(start) + 2 * px, bbox.top + 16 * px);
  }
  ctx.fillStyle = colour("alarm");
  for (const step of steps.stalls) ctx.fill(new Path2D(`M${at(step + 0.5)} ${bbox.top}l${-6 * px} ${-10 * px}h${12 * px}z`));
  ctx.restore();
}

function stepChart(steps) {
  const closed = (values) => [...values, values.at(-1)]; // a last point, so that the last step has a width
  const phases = Object.entries(steps.phases).map(([name, values]) => [name, closed(values)]);
  const x = phases[0][1].map((_, i) => i * steps.group), end = x.at(-1);
  let total = x.map(() => 0);
  const stacked = phases.map(([, values]) => (total = total.map((sum, i) => (values[i] == null ? null : sum + values[i]))));
  const common = { paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } };
  // Drawn from the top of the stack down, each over the one before.
  const series = phases.map(([name, values]) => ({
    ...common, label: name, width: 0, stroke: () => colour(name), fill: () => colour(name),
    value: (_, __, ___, i) => (i == null ? "" : ms(values[i])),
  })).reverse();
  const slowest = steps.slowest && { ...common, label: "slowest", stroke: () => colour("muted"), value: (_, v) => (v == null ? "" : ms(v)) };
  const usual = total.filter((v) => v != null).sort((a, b) => a - b);
  const ceiling = Math.max(2 * steps.median_ms, 1.2 * usual[Math.floor(usual.length * 0.97)]);
  const plot = chart($("step-chart"), {
    height: 300,
    padding: [14, 12, 0, 0],
    cursor: { y: false, points: { show: false } },
    scales: { x: { time: false }, y: { range: (_, __, max) => [0, 1.08 * ($("spikes").checked ? max : Math.min(max, ceiling))] } },
    series: [{ label: "step", value: (_, v) => v ?? "" }, ...(slowest ? [slowest] : []), ...series],
    hooks: {
      draw: [(plot) => drawMarks(plot, steps)],
      setScale: [({ scales }) => ($("range").value = `steps ${Math.round(scales.x.min)} to ${Math.round(scales.x.max) - 1}`)],
    },
  }, [x, ...(slowest ? [closed(steps.slowest)] : []), ...stacked.reverse()], { values: (_, ticks) => ticks.map(ms) }, { incrs: WHOLE_TICKS });

  const moves = { in: [0.5, 0], out: [2, 0], left: [1, -0.3], right: [1, 0.3], all: [Infinity, 0] };
  function move(name) {
    const { min, max } = plot.scales.x, [zoom, shift] = moves[name];
    const width = Math.min(end, Math.max((max - min) * zoom, 4 * steps.group));
    const from = Math.max(0, Math.min(end - width, (min + max - width) / 2 + shift * width));
    plot.setScale("x", { min: from, max: from + width });
  }
  for (const button of document.querySelectorAll("[data-move]")) button.onclick = () => move(button.dataset.move);
  $("step-chart").onkeydown = (event) => {
    const name = { "+": "in", "=": "in", "-": "out", ArrowLeft: "left", ArrowRight: "right", 0: "all" }[event.key];
    if (name && !event.ctrlKey && !event.metaKey && !event.altKey) move(name);
  };
  $("spikes").onchange = () => plot.setScale("x", { min: plot.scales.x.min, max: plot.scales.x.max });
}

function place(element, depth, from, share, background, title) {
  Object.assign(element.style, { top: `${depth * ROW_PX}px`, left: `${100 * from}%`, width: `${100 * share}%`, background });
  element.title = title;
}

function openedSteps({ slow, typical }) {
  function draw(parent, step, scale) {
    parent.replaceChildren();
    parent.style.height = `${(1 + Math.max(0, ...step.spans.map((span) => span[0]))) * ROW_PX}px`;
    for (const [depth, start, length, name, phase] of step.spans) {
      const label = `${name}, ${ms(length)}`;
      place(add(parent, "div", length / scale > 0.04 ? label : ""), depth, start / scale, length / scale, `var(--${phase})`, label);
    }
  }
  function show() {
    const step = slow[$("slow-choice").selectedIndex], both = Math.max(step.ms, typical.ms), same = $("same-scale").checked;
    draw($("slow-step"), step, same ? both : step.ms);
    draw($("typical-step"), typical, same ? both : typical.ms);
  }
  for (const step of slow) add($("slow-choice"), "option", `${step.step}: ${ms(step.ms)}`);
  $("typical-title").textContent = `Typical step ${typical.step}: ${ms(typical.ms)}`;
  $("same-scale").checked = slow[0].ms < 6 * typical.ms;
  $("slow-choice").onchange = $("same-scale").onchange = show;
  show();
}

function heatMap({ ranks, group, ms: rows }) {
  const canvas = $("heat"), context = canvas.getContext("2d");
  const known = rows.flat().filter((v) => v != null).sort((a, b) => a - b);
  const low = known[0], high = Math.max(known[Math.floor(known.length * 0.9995)], 1.5 * low);
  [canvas.width, canvas.height] = [rows[0].length, rows.length];
  canvas.style.height = `${Math.max(rows.length, Math.min(rows.length * 26, 420))}px`;
  context.fillStyle = "#ea580c";
  rows.forEach((row, y) => row.forEach((value, x) => {
    context.globalAlpha = value == null ? 0 : Math.min(1, 0.08 + (0.92 * (value - low)) / (high - low));
    context.fillRect(x, y, 1, 1);
  }));
  const labels = Math.min(ranks.length, 16);
  for (let i = 0; i < labels; i++) add($("heat-labels"), "span", `rank ${ranks[Math.floor(((i + 0.5) * ranks.length) / labels)]}`);
  $("heat-value").value = `From ${ms(low)} to ${ms(known.at(-1))}.`;
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const x = Math.floor((offsetX / canvas.clientWidth) * canvas.width), y = Math.floor((offsetY / canvas.clientHeight) * canvas.height);
    if (rows[y]) $("heat-value").value = `Rank ${ranks[y]}, from step ${x * group}: ${ms(rows[y][x])}`;
  };
}

function layerGrid({ names, steps, rows, all, share }) {
  const table = $("layer-grid"), known = rows.flat().filter((v) => typeof v === "number" && v > 0).sort((a, b) => a - b);
  const low = known[0] ?? 1, high = Math.max(known.at(-1) ?? 1, 10 * low);
  const strength = (v) => (share ? v : v > 0 ? 0.08 + (0.92 * Math.log(v / low)) / Math.log(high / low) : 0);
  $("layer-scale").textContent = (share ? "From 0 to 1." : `From ${low} (pale) to ${high}, on a log scale.`) + (all ? "" : " Not all layers and steps fit.");
  table.replaceChildren();
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody"), every = Math.ceil(steps.length / 5);
  add(head, "th", "step");
  for (let x = 0; x < steps.length; x += every) add(head, "th", steps[x]).colSpan = Math.min(every, steps.length - x);
  rows.forEach((row, y) => {
    const line = add(body, "tr");
    add(line, "th", names[y]).scope = "row";
    row.forEach((value, x) => {
      const cell = add(line, "td");
      cell.ariaLabel = `${names[y]}, step ${steps[x]}: ${value ?? "not measured"}`;
      if (value != null) cell.style.background = typeof value === "string" ? "#dc2626" : `rgb(37 99 235 / ${strength(value)})`;
    });
  });
  table.onpointerover = table.onclick = ({ target }) => ($("layer-value").value = target.ariaLabel ?? $("layer-value").value);
}

function gauge({ title, axis, x, series }, parent) {
  const lines = Object.keys(series).map((label, i) => ({
    label, width: 2, points: { show: false }, stroke: () => colour(["forward", "data", "backward"][i]), value: (_, v) => v ?? "",
  }));
  const scales = { x: { time: false }, y: { range: (_, __, max) => [0, 1.1 * max] } };
  chart(parent, { title, height: 170, scales, series: [{ label: axis, value: (_, v) => v ?? "" }, ...lines] }, [x, ...Object.values(series)]);
}

function flameGraph(parent, root, path = [root], focus = false) {
  const top = path.at(-1);
  let deepest = 0;
  function draw(trail, from, share) {
    const [name, seconds] = trail.at(-1), label = `${name}, ${ms(seconds * 1000)}`;
    const hue = 15 + ([...name].reduce((sum, char) => sum + char.codePointAt(0), 0) % 35);
    const button = add(parent, "button", share > 0.03 ? label : "");
    place(button, trail.length - 1, from, share, `hsl(${hue} 90% 72%)`, label);
    button.tabIndex = share > 0.03 ? 0 : -1;
    button.onclick = () => flameGraph(parent, root, trail, true);
    deepest = Math.max(deepest, trail.length);
    return button;
  }
  function descend(trail, from) {
    for (const child of trail.at(-1)[2]) {
      draw([...trail, child], from, child[1] / top[1]);
      descend([...trail, child], from);
      from += child[1] / top[1];
    }
  }
  parent.replaceChildren();
  const chosen = path.map((_, i) => draw(path.slice(0, i + 1), 0, 1)).at(-1);
  descend(path, 0);
  parent.style.height = `${deepest * ROW_PX}px`;
  if (focus) chosen.focus();
}

function sortable(table) {
  const headings = [...table.tHead.rows[0].cells], body = table.tBodies[0];
  headings.forEach((heading, column) => (heading.firstChild.onclick = () => {
    const first = column ? "descending" : "ascending", second = column ? "ascending" : "descending";
    const order = heading.ariaSort === first ? second : first;
    const compare = ({ cells: a }, { cells: b }) =>
      column ? a[column].dataset.value - b[column].dataset.value : a[0].textContent.localeCompare(b[0].textContent);
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.ariaSort = order;
    body.append(...[...body.rows].sort((a, b) => (order === "ascending" ? compare(a, b) : compare(b, a))));
  }));
}

if (data.steps && Object.keys(data.steps.phases).length) stepChart(data.steps);
if (data.opened) openedSteps(data.opened);
if (data.heat) heatMap(data.heat);
if (data.layers.length) {
  for (const view of data.layers) add($("layer-choice"), "option", view.title);
  $("layer-choice").onchange = () => layerGrid(data.layers[$("layer-choice").selectedIndex]);
  layerGrid(data.layers[0]);
}
data.gauges.map((each) => [each, add($("gauges"), "div")]).forEach(([each, parent]) => gauge(each, parent));
document.querySelectorAll(".flame").forEach((parent, i) => flameGraph(parent, data.flames[i].root));
document.querySelectorAll(".sortable").forEach(sortable);
