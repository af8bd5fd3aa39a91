// One metric of several runs. Hovering reads a point, a click opens it, and a drag zooms.

import { fill, h, svg } from "./dom.js";
import { band, BOX, scales, smoothed } from "./scales.js";
import { number } from "./text.js";

const MAX_DOTS = 60;
const DRAG_PX = 6;
const FLOOR = BOX.height - BOX.bottom;

function axes({ x, y, steps, values, width }) {
  return [
    values.map((value) => svg("line", { x1: BOX.left, x2: width - BOX.right, y1: y(value), y2: y(value) })),
    values.map((value) => svg("text", { x: BOX.left - 6, y: y(value) + 4, "text-anchor": "end" }, number(value))),
    steps.map((step) => svg("text", { x: x(step), y: BOX.height - 5, "text-anchor": "middle" }, step)),
  ];
}

function curve({ points, color }, { x, y, width }, smooth) {
  const place = ([step, value]) => `${x(step).toFixed(1)} ${y(value).toFixed(1)}`;
  const path = (along, kind) => along.length > 0 && svg("path", { d: `M${along.map(place).join("L")}`, class: kind });
  return svg("g", { "--run": color },
    path(band(points), "band"),
    path(points, smooth ? "raw" : points.length > width / 2 && "dense"),
    smooth > 0 && path(smoothed(points, smooth)),
    points.length <= MAX_DOTS && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })));
}

/** The runs' points at the step nearest to a place in the chart. The nearest of them `isChosen`. */
function pointsNear(lines, { x, y }, left, top) {
  const nearest = (items, distance) => items.reduce((a, b) => (Math.abs(distance(b)) < Math.abs(distance(a)) ? b : a));
  const candidates = lines.map(({ run, color, points }) => {
    const [step, value, error] = nearest(points, ([each]) => x(each) - left);
    return { run, color, step, value, error };
  });
  const { step } = nearest(candidates, (each) => x(each.step) - left);
  const found = candidates.filter((each) => each.step === step);
  nearest(found, (each) => y(each.value) - top).isChosen = true;
  return found;
}

function reading({ run, color, value, error, isChosen }) {
  return h("div.entry", { "--run": color, "aria-current": isChosen },
    h("span.run", run),
    h("span", number(value), error != null && ` ± ${number(error)}`));
}

function pointerHandlers(lines, scale, cursor, tip, { open, zoom }) {
  const { x, y, stepAt } = scale;
  let dragFrom = null;

  function locate(event) {
    const corner = event.currentTarget.getBoundingClientRect();
    const left = event.clientX - corner.left;
    const found = pointsNear(lines, scale, left, event.clientY - corner.top);
    return { left, found, from: Math.min(left, dragFrom ?? left), to: Math.max(left, dragFrom ?? left) };
  }

  return {
    onpointerdown(event) {
      if (event.button !== 0) return;
      dragFrom = locate(event).left;
      event.currentTarget.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      const { found, from, to } = locate(event);
      const [{ step }] = found;
      fill(cursor,
        svg("rect.drag", { x: from, width: to - from, y: BOX.top, height: FLOOR - BOX.top }),
        svg("line.cursor", { x1: x(step), x2: x(step), y1: BOX.top, y2: FLOOR }),
        found.map((at) => svg("circle", { cx: x(step), cy: y(at.value), r: at.isChosen ? 5 : 3, "--run": at.color })));
      fill(tip, h("div.soft", `Step ${step} · click to open`), found.map(reading));
    },
    onpointerup(event) {
      if (dragFrom == null) return;
      const { found, from, to } = locate(event);
      dragFrom = null;
      if (to - from < DRAG_PX) open(found.find((each) => each.isChosen));
      else zoom(Math.max(Math.floor(stepAt(from)), 0), Math.ceil(stepAt(to)));
    },
    onpointerleave() {
      dragFrom = null;
      fill(cursor);
      fill(tip);
    },
  };
}

function draw(plot, lines, options) {
  const scale = scales(lines.flatMap(({ points }) => points.concat(band(points))), plot.clientWidth, options.log);
  const [cursor, tip] = [svg("g"), h("div.tip")];
  const attributes = { width: scale.width, height: BOX.height, ...pointerHandlers(lines, scale, cursor, tip, options) };
  fill(plot, svg("svg", attributes, axes(scale), lines.map((line) => curve(line, scale, options.smooth)), cursor), tip);
}

/** Each of `lines` has a `run`, a `color` and `points`. */
export function chart(name, title, lines, options) {
  const plot = h("div.plot");
  const resized = new ResizeObserver(() => (plot.isConnected ? draw(plot, lines, options) : resized.disconnect()));
  if (lines.length) resized.observe(plot);
  else fill(plot, h("p.empty", "No values in these steps"));
  const caption = h("figcaption", { title: name }, h("b", title || name), title && h("code", name));
  return h("figure.card", { "data-metric": name }, caption, plot);
}
