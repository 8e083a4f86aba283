// Ranks by steps, one pixel of a canvas to a cell: a chart library would make an object of each.
const heatStops = matchMedia("screen and (prefers-color-scheme: dark)").matches
  ? [[44, 48, 74], [128, 44, 110], [214, 72, 76], [250, 152, 50], [252, 240, 160]]
  : [[255, 243, 208], [253, 204, 110], [244, 132, 60], [206, 52, 62], [104, 16, 72]];
const mostHeatLines = 256;

// Where several rows share a line of the map, it shows the worst of them. Gives that cell's index.
function worstCell(heat, metric, line, column) {
  let worst = line * heat.rowsInLine * heat.columns.length + column;
  const end = Math.min(worst + heat.rowsInLine * heat.columns.length, metric.values.length);
  const badness = (at) => (metric.values[at] === null ? -Infinity : metric.values[at] * (metric.low_is_bad ? -1 : 1));
  for (let at = worst; at < end; at += heat.columns.length) if (badness(at) > badness(worst)) worst = at;
  return worst;
}

function heatInk(fraction) {
  const at = Math.min(Math.max(fraction, 0), 1) * (heatStops.length - 1);
  const below = Math.min(Math.floor(at), heatStops.length - 2);
  return heatStops[below].map((part, i) => part + (heatStops[below + 1][i] - part) * (at - below));
}

// Of the settled steps, and at least a tenth of the value wide, so that noise does not look like a fault.
function heatRange(values, columns) {
  const isSettled = (i) => !columns[i % columns.length].warmup && !columns[i % columns.length].partial;
  const known = values.filter((value) => value !== null);
  const settled = values.filter((value, i) => value !== null && isSettled(i));
  const shown = settled.length ? settled : known;
  const [low, high] = [shown.reduce((a, b) => Math.min(a, b)), shown.reduce((a, b) => Math.max(a, b))];
  return { low, high, least: Math.max(high - low, high / 10, 1e-9) };
}

function paintHeat(canvas, heat, metric, scale) {
  const { low, high, least } = heatRange(metric.values, heat.columns);
  const [good, bad] = metric.low_is_bad ? [high, high - least] : [low, low + least];
  const context = canvas.getContext("2d");
  const image = context.createImageData(canvas.width, canvas.height);
  for (let i = 0; i < canvas.width * canvas.height; i++) {
    const value = metric.values[worstCell(heat, metric, Math.floor(i / canvas.width), i % canvas.width)];
    if (value !== null) image.data.set([...heatInk((value - good) / (bad - good)), 255], 4 * i);
  }
  context.putImageData(image, 0, 0);
  scale.replaceChildren(`better ${formats[metric.unit](good)}`);
  add(scale, "i").style.background = `linear-gradient(90deg, ${heatStops.map((stop) => `rgb(${stop})`)})`;
  scale.append(`${formats[metric.unit](bad)} worse`);
}

// Stragglers are always named. Other labels are spaced out, and give way to them.
function labelRows(axis, rows, rowHeight) {
  const room = Math.ceil(16 / rowHeight);
  const every = 2 ** Math.ceil(Math.log2(rows.length > 32 ? 2 * room : room));
  const taken = [];
  const label = (i, className) => {
    if (taken.some((other) => Math.abs(other - i) < room)) return;
    taken.push(i);
    add(axis, "span", className, rows[i].label).style.top = `${(i + 0.5) * rowHeight}px`;
  };
  rows.forEach((row, i) => row.straggler && label(i, "named"));
  for (let i = 0; i < rows.length; i += every) label(i, "");
}

function labelColumns(axis, columns) {
  const every = Math.ceil(columns.length / Math.min(Math.max(Math.floor(axis.clientWidth / 60), 2), 10));
  for (let i = 0; i < columns.length; i += every) {
    const label = add(axis, "span", "", `${i ? "" : "step "}${columns[i].step.toLocaleString("en")}`);
    label.style.left = `${(100 * (i + 0.5)) / columns.length}%`;
  }
}

function explainCells(canvas, heat, chosen) {
  const tip = add(document.body, "div", "tip");
  tip.hidden = true;
  canvas.onmouseleave = () => (tip.hidden = true);
  canvas.onmousemove = (event) => {
    const box = canvas.getBoundingClientRect();
    const cell = (offset, length, cells) => Math.min(Math.max(Math.floor((offset / length) * cells), 0), cells - 1);
    const line = cell(event.clientY - box.top, box.height, canvas.height);
    const column = cell(event.clientX - box.left, box.width, heat.columns.length);
    const metric = chosen();
    const at = worstCell(heat, metric, line, column);
    const row = Math.floor(at / heat.columns.length);
    const mark = { e: "~", l: "≥", u: "≤" }[metric.marks[at]] ?? "";
    const value = metric.values[at] === null ? "not known" : mark + formats[metric.unit](metric.values[at]);
    tip.textContent = `${heat.rows[row].name}\n${heat.columns[column].name}\n${metric.name}: ${value}`;
    tip.hidden = false;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - 240)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  };
}

function showHeatMap({ heat }) {
  const section = document.getElementById("heat-map");
  if (!describe(section, heat)) return;
  heat.rowsInLine = Math.ceil(heat.rows.length / mostHeatLines);
  const lines = Math.ceil(heat.rows.length / heat.rowsInLine);
  const sharing = heat.rowsInLine * heat.ranks_in_row;
  if (sharing > 1) section.querySelector(".note").append(` A line shows the worst of ${sharing} ranks.`);
  const choices = add(section, "div", "choices");
  const caveats = add(section, "p", "caveat");
  const grid = add(section, "div", "heat");
  const lineHeight = Math.min(Math.max(Math.floor(400 / lines), 2), 26);
  labelRows(add(grid, "div", "axis rows"), heat.rows, lineHeight / heat.rowsInLine);
  const canvas = Object.assign(add(grid, "canvas"), { width: heat.columns.length, height: lines });
  canvas.style.height = `${lines * lineHeight}px`;
  labelColumns(add(grid, "div", "axis columns"), heat.columns);

  const buttons = heat.metrics.map((metric) => add(choices, "button", "", metric.name));
  const scale = add(choices, "div", "scale");
  let chosen;
  const choose = (index) => {
    chosen = heat.metrics[index];
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === index));
    caveats.textContent = chosen.caveats;
    paintHeat(canvas, heat, chosen, scale);
  };
  buttons.forEach((button, i) => (button.onclick = () => choose(i)));
  choose(Math.max(heat.metrics.findIndex((metric) => metric.name === heat.first), 0));
  explainCells(canvas, heat, () => chosen);
}

showHeatMap(report);
