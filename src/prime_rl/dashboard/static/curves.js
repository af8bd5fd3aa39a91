// The first view: the runs, the choice of metrics, and their charts.

import { chart } from "./chart.js";
import { button, fill, h, notice, searchInput, select } from "./dom.js";
import { ask, changeDetector, go, link, readState, stepKeys } from "./state.js";

const COLORS = 8; // --color-0 and so on, in the style sheet
const SMOOTHING = { "": "No smoothing", 0.6: "Smoothing 0.6", 0.9: "Smoothing 0.9", 0.99: "Smoothing 0.99" };
const SCALES = { "": "Linear scale", 1: "Log scale where wide" };
const EVAL_METRIC = /^(time\/)?eval\b/;

/** A box that puts `name` in or out of a list in the address. */
function toggle(key, chosen, name, label) {
  function onchange(event) {
    const names = (readState()[key] ?? chosen).filter((each) => each && each !== name);
    if (event.target.checked) names.push(name);
    go("curves", { [key]: names.length ? names : "" }); // leaving the key out would bring the default back
  }
  const box = h("input", { type: "checkbox", id: `${key}:${name}`, checked: chosen.includes(name), onchange });
  return h("label", box, label);
}

function progress({ step, max_steps, finished, written }) {
  if (finished) return `Finished at step ${step}`;
  const date = new Date(written * 1000);
  const style = date.toDateString() === new Date().toDateString() ? { timeStyle: "short" } : { dateStyle: "short" };
  return `Step ${step}${max_steps ? ` of ${max_steps}` : ""} · updated ${date.toLocaleString([], style)}`;
}

function runEntry(run, chosen) {
  return h("li", { "--run": run.color },
    toggle("runs", chosen, run.name, h("b", run.name)),
    h("div.soft", progress(run)),
    h("div.links",
      h("a", { href: link("step", { run: run.name, step: "latest" }) }, "Latest step"),
      h("a", { href: link("search", { run: run.name }) }, "Search")),
    notice(run.problem));
}

function controls({ from, to, metrics, smooth, log }) {
  return [
    h("span.soft.grow", "Click a point to read its rollouts. Drag to zoom. A band is one standard error."),
    (from || to) && button(`Steps ${from ?? 0} to ${to ?? "the last"} ✕`, link("curves", { from: null, to: null })),
    metrics && button("Default metrics", link("curves", { metrics: null })),
    select("Smoothing", SMOOTHING, smooth, (value) => go("curves", { smooth: value })),
    select("Scale", SCALES, log, (value) => go("curves", { log: value })),
  ];
}

function metricChart(name, curves, state) {
  const inRange = ([step]) => step >= (state.from ?? 0) && step <= (state.to ?? Infinity);
  const lines = curves.map(({ run, color, points, errors }) => {
    const shown = points[name]?.filter(inRange) ?? [];
    return { run, color, points: shown.map(([step, value]) => [step, value, errors[name][step]]) };
  });
  const title = curves.map((each) => each.titles[name]).find(Boolean);
  return chart(name, title, lines.filter((line) => line.points.length), {
    log: state.log,
    smooth: Number(state.smooth ?? 0),
    open: ({ run, step }) => go("step", { run, ...stepKeys({ step, is_eval: EVAL_METRIC.test(name) }) }),
    zoom: (from, to) => go("curves", { from, to }),
  });
}

async function load(state, signal) {
  const runs = (await ask("runs", {}, signal)).map((run, at) => ({ ...run, color: `var(--color-${at % COLORS})` }));
  const newest = runs.toSorted((a, b) => b.written - a.written).slice(0, COLORS);
  const chosen = state.runs?.filter(Boolean) ?? newest.map((run) => run.name);
  const curvesOf = async ({ name: run, color }) => (
    { run, color, ...(await ask("curves", { run, metrics: state.metrics }, signal)) }
  );
  return { runs, chosen, curves: await Promise.all(runs.filter((run) => chosen.includes(run.name)).map(curvesOf)) };
}

export function curvesView() {
  const [runList, metricList, toolbar, charts] = [h("ul.runs"), h("div.metrics"), h("div.toolbar"), h("div.charts")];
  const [hasMoved, hasChanged] = [changeDetector(), changeDetector()];
  const filter = searchInput("Filter metrics", applyFilter);

  function applyFilter() {
    const wanted = filter.value.toLowerCase();
    for (const label of metricList.children) label.hidden = !label.textContent.toLowerCase().includes(wanted);
  }

  async function show(state, signal) {
    const { runs, chosen, curves } = await load(state, signal);
    fill(runList, runs.map((run) => runEntry(run, chosen)));
    if (hasMoved(state)) fill(toolbar, controls(state));
    if (!hasChanged(state, curves)) return;

    const metrics = state.metrics?.filter(Boolean) ?? [...new Set(curves.flatMap((each) => Object.keys(each.points)))];
    const names = [...new Set([...metrics, ...curves.flatMap((each) => each.names)])].sort();
    const absent = chosen.filter((name) => !runs.some((run) => run.name === name));
    const whyEmpty = curves.length && !names.length ? "No step has been logged yet." : "Choose runs and metrics.";
    fill(metricList, names.map((name) => toggle("metrics", metrics, name, h("span", name))));
    applyFilter();
    fill(charts,
      absent.length > 0 && notice(`This dashboard doesn't serve ${absent.join(", ")}.`),
      metrics.length ? metrics.map((name) => metricChart(name, curves, state)) : h("p.empty", whyEmpty));
  }

  const side = h("aside",
    h("section.card", h("h2", "Runs"), runList),
    h("section.card", h("h2", "Metrics"), filter, metricList));
  return { element: h("div.split", side, h("div", toolbar, charts)), show, live: true };
}
