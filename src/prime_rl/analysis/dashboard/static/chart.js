// One metric of several runs. Hovering or the arrow keys read a point, a click or Enter opens it, and a drag zooms.

import { fill, h, svg } from "./dom.js";
import { band, BOX, scales, smoothed } from "./scales.js";
import { number } from "./text.js";

const MAX_DOTS = 60;
const DRAG_PX = 6;
const FLOOR = BOX.height - BOX.bottom;
const reached = new Map(); // by metric, the step and run that the keys are at. A live run's charts are drawn anew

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

/** Shows the values at one step, or with no points, nothing. A pointer also gives the stretch of its `drag`. */
function readout({ x, y }, cursor, tip) {
  return (found = [], drag = null) => {
    const [step, how] = [found[0]?.step, drag ? "click to open" : "arrows move, Enter opens"];
    fill(cursor, step != null && [
      drag && svg("rect.drag", { x: drag.from, width: drag.to - drag.from, y: BOX.top, height: FLOOR - BOX.top }),
      svg("line.cursor", { x1: x(step), x2: x(step), y1: BOX.top, y2: FLOOR }),
      found.map((at) => svg("circle", { cx: x(step), cy: y(at.value), r: at.isChosen ? 5 : 3, "--run": at.color })),
    ]);
    fill(tip, step != null && [h("div.soft", `Step ${step} · ${how}`), found.map(reading)]);
    if (step != null) placeInSight(tip);
  };
}

/** Under its chart, or else above it, or else as low as the window allows. */
function placeInSight(tip) {
  const [{ top, bottom }, height] = [tip.parentElement.getBoundingClientRect(), tip.offsetHeight];
  const fits = (start) => start >= 0 && start + height <= innerHeight;
  tip.style.top = `${([bottom, top - height].find(fits) ?? Math.max(innerHeight - height, 0)) - top}px`;
}

/** Left, Right, Home and End choose a step, and Up and Down a run. */
function listenToKeys(plot, name, lines, scale, show, open) {
  const steps = [...new Set(lines.flatMap(({ points }) => points.map(([step]) => step)))].sort((a, b) => a - b);
  const clamped = (items, at) => items[Math.min(Math.max(at, 0), items.length - 1)];

  function move(across, down) {
    const { step = steps.at(-1), run } = reached.get(name) ?? {};
    const found = pointsNear(lines, scale, scale.x(clamped(steps, steps.indexOf(step) + across)), 0);
    const chosen = clamped(found, Math.max(found.findIndex((each) => each.run === run), 0) + down);
    reached.set(name, chosen);
    show(found.map((each) => ({ ...each, isChosen: each === chosen })));
    return chosen;
  }

  plot.onkeydown = (event) => {
    const moves = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
    const by = { ...moves, Home: [-Infinity, 0], End: [Infinity, 0], Enter: [0, 0] }[event.key];
    if (!by || event.altKey || event.metaKey) return;
    event.preventDefault();
    const chosen = move(...by);
    if (event.key === "Enter") open(chosen);
  };
  // In the next frame, when the browser has scrolled to the chart.
  plot.onfocus = () => requestAnimationFrame(() => plot.matches(":focus-visible") && move(0, 0));
  plot.onblur = () => show();
  plot.onfocus();
}

function pointerHandlers(lines, scale, show, { open, zoom }) {
  const { stepAt } = scale;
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
      show(found, { from, to });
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
      show();
    },
  };
}

function draw(plot, name, lines, options) {
  const scale = scales(lines.flatMap(({ points }) => points.concat(band(points))), plot.clientWidth, options.log);
  const [cursor, tip] = [svg("g"), h("div.tip", { role: "status" })];
  const show = readout(scale, cursor, tip);
  const attributes = { width: scale.width, height: BOX.height, ...pointerHandlers(lines, scale, show, options) };
  fill(plot, svg("svg", attributes, axes(scale), lines.map((line) => curve(line, scale, options.smooth)), cursor), tip);
  listenToKeys(plot, name, lines, scale, show, options.open);
}

/** Each of `lines` has a `run`, a `color` and `points`. */
export function chart(name, title, lines, options) {
  const keys = { id: `chart:${name}`, tabindex: 0, role: "group", "aria-label": `Chart of ${title || name}` };
  const plot = h("div.plot", lines.length ? keys : {});
  const resized = new ResizeObserver(() => {
    if (plot.isConnected) draw(plot, name, lines, options);
    else resized.disconnect();
  });
  if (lines.length) resized.observe(plot);
  else fill(plot, h("p.empty", "No values in these steps"));
  const caption = h("figcaption", { title: name }, h("b", title || name), title && h("code", name));
  return h("figure.card", { "data-metric": name }, caption, plot);
}
