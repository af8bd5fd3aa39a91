// One metric of several runs. Hovering reads a point, a click opens it, and a drag zooms.

import { fill, h, svg } from "./dom.js";
import { number } from "./text.js";

const HEIGHT = 190, LEFT = 54, RIGHT = 12, TOP = 8, BOTTOM = 22;
const MAX_DOTS = 60, DRAG_PX = 6;

/** An exponential moving average, corrected for its start at zero. It decays by the step, so it barely moves rare evals. */
function smoothed(points, weight) {
  let sum = 0, total = 0;
  return points.map(([step, value], at) => {
    const kept = at && weight ** (step - points[at - 1][0]);
    [sum, total] = [sum * kept + value, total * kept + 1];
    return [step, sum / total];
  });
}

const extent = (values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));

function ticks(low, high, most, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const gap = Math.max(least, [1, 2, 5, 10].map((each) => each * power).find((each) => (high - low) / each <= most));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => Number(((first + at) * gap).toPrecision(12)) + 0);
}

function scales(points, width, log) {
  const [first, last] = extent(points.map(([step]) => step));
  const [start, end] = first < last ? [first, last] : [first - 1, last + 1];
  const [least, most] = extent(points.map(([, value]) => value));
  const isLog = log && least > 0 && most / least >= 100;
  const lift = isLog ? Math.log10 : (value) => value;
  const margin = Math.max((lift(most) - lift(least)) * 0.06, Math.abs(lift(most)) * 0.002) || 1;
  const low = lift(least) - margin, high = lift(most) + margin;
  return {
    x: (step) => LEFT + ((step - start) / (end - start)) * (width - LEFT - RIGHT),
    y: (value) => TOP + ((high - lift(value)) / (high - low)) * (HEIGHT - TOP - BOTTOM),
    stepAt: (x) => start + ((x - LEFT) / (width - LEFT - RIGHT)) * (end - start),
    steps: ticks(start, end, width / 70, 1),
    values: isLog ? ticks(low, high, 5, 1).map((power) => 10 ** power) : ticks(low, high, 6),
  };
}

function draw(plot, lines, { log, smooth, open, zoom }) {
  const width = plot.clientWidth;
  const { x, y, stepAt, steps, values } = scales(lines.flatMap((line) => line.points), width, log);
  const path = (points) => "M" + points.map(([step, value]) => `${x(step).toFixed(1)} ${y(value).toFixed(1)}`).join("L");
  const cursor = svg("g"), tip = h("div.tip");
  const at = (event) => [event.clientX - plot.getBoundingClientRect().left, event.clientY - plot.getBoundingClientRect().top];
  const least = (items, measure) => items.reduce((a, b) => (measure(b) < measure(a) ? b : a));
  let dragFrom = null;

  /** Each run's point at the step nearest the pointer, and of those the nearest. */
  function pointsAt([left, top]) {
    const each = lines.map((line) => ({ line, point: least(line.points, ([step]) => Math.abs(x(step) - left)) }));
    const [step] = least(each, ({ point }) => Math.abs(x(point[0]) - left)).point;
    const found = each.filter(({ point }) => point[0] === step);
    return { step, found, nearest: least(found, ({ point }) => Math.abs(y(point[1]) - top)) };
  }

  function onpointermove(event) {
    const [left] = at(event), { step, found, nearest } = pointsAt(at(event));
    fill(cursor,
      dragFrom != null && svg("rect.drag", { x: Math.min(left, dragFrom), width: Math.abs(left - dragFrom), y: TOP, height: HEIGHT - TOP - BOTTOM }),
      svg("line.cursor", { x1: x(step), x2: x(step), y1: TOP, y2: HEIGHT - BOTTOM }),
      found.map((each) => svg("circle", { cx: x(step), cy: y(each.point[1]), r: each === nearest ? 5 : 3, "--run": each.line.color })));
    fill(tip, h("div.soft", `Step ${step} · click to open`), found.map((each) =>
      h("div.entry", { "--run": each.line.color, "aria-current": each === nearest }, h("span.run", each.line.run), h("span", number(each.point[1])))));
  }

  function onpointerup(event) {
    const [left] = at(event), { step, nearest } = pointsAt(at(event));
    if (dragFrom == null) return;
    if (Math.abs(left - dragFrom) < DRAG_PX) open(nearest.line.run, step);
    else zoom(Math.floor(stepAt(Math.min(left, dragFrom))), Math.ceil(stepAt(Math.max(left, dragFrom))));
    dragFrom = null;
  }

  function onpointerdown(event) {
    if (event.button !== 0) return;
    [dragFrom] = at(event);
    event.currentTarget.setPointerCapture(event.pointerId);
  }

  function onpointerleave() {
    dragFrom = null;
    [cursor, tip].forEach((element) => fill(element));
  }

  fill(plot, svg("svg", { width, height: HEIGHT, onpointermove, onpointerup, onpointerdown, onpointerleave },
    values.map((value) => [
      svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)),
    ]),
    steps.map((step) => svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, step)),
    lines.map(({ points, color }) => svg("g", { "--run": color },
      svg("path", { d: path(points), class: smooth ? "raw" : points.length > width / 2 && "dense" }),
      smooth > 0 && svg("path", { d: path(smoothed(points, smooth)) }),
      points.length <= MAX_DOTS && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })))),
    cursor), tip);
}

/** `lines` have a `run`, a `color` and `points` of [step, value]. */
export function chart(name, title, lines, options) {
  const plot = h("div.plot");
  const resized = new ResizeObserver(() => (plot.isConnected ? draw(plot, lines, options) : resized.disconnect()));
  if (lines.length) resized.observe(plot);
  else fill(plot, h("p.empty", "No values in these steps"));
  return h("figure.card", { "data-metric": name }, h("figcaption", { title: name }, h("b", title || name), title && h("code", name)), plot);
}
