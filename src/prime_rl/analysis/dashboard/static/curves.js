// The first view: the runs, the choice of metrics, and their charts.

import { chart } from "./chart.js";
import { colorsOf } from "./colors.js";
import { button, fill, h, notice, searchInput, select } from "./dom.js";
import { ask, changeDetector, go, link, readState, Refusal, stepKeys } from "./state.js";

const RUNS_AT_FIRST = 8;
const SMOOTHING = { "": "No smoothing", 0.6: "Smoothing 0.6", 0.9: "Smoothing 0.9", 0.99: "Smoothing 0.99" };
const SCALES = { "": "Linear scale", 1: "Log scale where wide" };
const KEY = "Click a point to read its rollouts. Drag to zoom. A band is one standard error.";
const EVAL_METRIC = /^(time\/)?eval\b/;

/** A box that puts `name` in or out of a list in the address. */
function toggle(key, chosen, name, label) {
  function onchange(event) {
    const names = (readState()[key] ?? chosen).filter((each) => each && each !== name);
    if (event.target.checked) names.push(name);
    go("curves", { [key]: names.length ? names : "" }); // leaving the key out would bring the default back
  }
  const box = h("input", { type: "checkbox", id: `${key}:${name}`, checked: chosen.includes(name), onchange });
  box.value = name;
  return h("label", box, label);
}

function status({ step, max_steps, finished, early_finish, written }) {
  const place = `${step}${max_steps ? ` of ${max_steps}` : ""}`;
  if (step == null) return "";
  if (finished) return early_finish ? `Finished early, at step ${place}` : `Finished at step ${step}`;
  const date = new Date(written * 1000);
  const style = date.toDateString() === new Date().toDateString() ? { timeStyle: "short" } : { dateStyle: "short" };
  return `Step ${place} · updated ${date.toLocaleString([], style)}`;
}

function runEntry(run, chosen, { color, problem } = {}) {
  return h("li", { "--run": color },
    toggle("runs", chosen, run.name, h("b", run.name)),
    h("div.soft", status(run.progress)),
    run.progress.finished && notice(run.progress.early_finish),
    h("div.links",
      h("a", { href: link("step", { run: run.name, step: "latest" }) }, "Latest step"),
      h("a", { href: link("search", { run: run.name }) }, "Search")),
    [...new Set([...run.progress.problems, problem])].map((text) => notice(text, "bad")));
}

function controls({ from, to, metrics, smooth, log }) {
  return [
    h("span.soft.grow", KEY),
    (from || to) && button(`Steps ${from ?? 0} to ${to ?? "the last"} ✕`, link("curves", { from: null, to: null })),
    metrics && button("Default metrics", link("curves", { metrics: null })),
    select("Smoothing", SMOOTHING, smooth, (value) => go("curves", { smooth: value })),
    select("Scale", SCALES, log, (value) => go("curves", { log: value })),
  ];
}

/** A metric in the list, under the title of its chart if it has one. */
function metricEntry(name, title, chosen) {
  return toggle("metrics", chosen, name, h("span", title && [h("b", title), " "], name));
}

function metricChart(name, title, curves, state) {
  const inRange = ([step]) => step >= (state.from ?? 0) && step <= (state.to ?? Infinity);
  const lines = curves.map(({ run, color, points, errors }) => {
    const shown = points[name]?.filter(inRange) ?? [];
    return { run, color, points: shown.map(([step, value]) => [step, value, errors[name][step]]) };
  });
  return chart(name, title, lines.filter((line) => line.points.length), {
    log: state.log,
    smooth: Number(state.smooth ?? 0),
    open: ({ run, step }) => go("step", { run, ...stepKeys({ step, is_eval: EVAL_METRIC.test(name) }) }),
    zoom: (from, to) => go("curves", { from, to }),
  });
}

/** A run that can't be read has no curves, and keeps no other's from being drawn. */
async function curvesOf(run, metrics, signal) {
  try {
    return await ask("curves", { run, metrics }, signal);
  } catch (failure) {
    if (!(failure instanceof Refusal)) throw failure;
    return { names: [], points: {}, errors: {}, titles: {}, problem: failure.message };
  }
}

async function load(state, signal) {
  const [runs, palette] = await Promise.all([ask("runs", {}, signal), ask("colors", {}, signal)]);
  const newest = runs.toSorted((a, b) => b.progress.written - a.progress.written).slice(0, RUNS_AT_FIRST);
  const chosen = state.runs?.filter(Boolean) ?? runs.filter((run) => newest.includes(run)).map((run) => run.name);
  const shown = [...new Set(chosen)].flatMap((name) => runs.filter((run) => run.name === name));
  const colors = colorsOf(shown, palette);
  const withCurves = async ({ name: run }) => (
    { run, color: colors.get(run), ...(await curvesOf(run, state.metrics, signal)) }
  );
  return { runs, chosen, curves: await Promise.all(shown.map(withCurves)) };
}

export function curvesView() {
  const [runList, metricList, toolbar, charts] = [h("ul.runs"), h("div.metrics"), h("div.toolbar"), h("div.charts")];
  const [hasMoved, hasChanged] = [changeDetector(), changeDetector()];
  const filter = searchInput("Filter metrics", applyFilter);
  let ticked; // a metric whose chart is yet to be brought into sight
  metricList.onchange = ({ target }) => (ticked = target.checked && target.value);

  function applyFilter() {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const label of metricList.children) {
      label.hidden = !words.every((word) => label.textContent.toLowerCase().includes(word));
    }
  }

  async function show(state, signal) {
    const { runs, chosen, curves } = await load(state, signal);
    fill(runList, runs.map((run) => runEntry(run, chosen, curves.find((each) => each.run === run.name))));
    if (hasMoved(state)) fill(toolbar, controls(state));
    if (!hasChanged(state, curves)) return;

    const metrics = state.metrics?.filter(Boolean) ?? [...new Set(curves.flatMap((each) => Object.keys(each.points)))];
    const names = [...new Set([...metrics, ...curves.flatMap((each) => each.names)])].sort();
    const titles = Object.assign({}, ...curves.map((each) => each.titles));
    const absent = chosen.filter((name) => !runs.some((run) => run.name === name));
    const whyEmpty = curves.length && !names.length ? "No step has been logged yet." : "Choose runs and metrics.";
    fill(metricList, names.map((name) => metricEntry(name, titles[name], metrics)));
    applyFilter();
    fill(charts,
      absent.length > 0 && notice(`This dashboard doesn't serve ${absent.join(", ")}.`),
      metrics.length ? metrics.map((name) => metricChart(name, titles[name], curves, state)) : h("p.empty", whyEmpty));
  }

  function reveal() {
    [...charts.children].find((each) => each.dataset.metric === ticked)?.scrollIntoView({ block: "nearest" });
    ticked = null;
  }

  const side = h("aside.choices",
    h("section.card", h("h2", "Runs"), runList),
    h("section.card", h("h2", "Metrics"), filter, metricList));
  return { element: h("div.split", side, h("div", toolbar, charts)), show, reveal, live: true };
}
