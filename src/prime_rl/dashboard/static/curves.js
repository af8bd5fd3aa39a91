// The first view: the runs, the choice of metrics, and their charts.

import { chart } from "./chart.js";
import { button, fill, h, notice, select } from "./dom.js";
import { ask, changeDetector, go, link } from "./state.js";
import { number } from "./text.js";

const COLORS = 8; // --color-0 and so on, in the style sheet
const SMOOTHING = { "": "No smoothing", "0.6": "Smoothing 0.6", "0.9": "Smoothing 0.9", "0.99": "Smoothing 0.99" };

/** A box that puts `name` in or out of a list in the address. An empty name keeps an empty list from meaning the default. */
function toggle(key, chosen, name, label) {
  const others = chosen.filter((each) => each && each !== name);
  const onchange = (event) => go("curves", { [key]: event.target.checked ? [...others, name] : others.length ? others : [""] });
  return h("label", h("input", { type: "checkbox", id: `${key}:${name}`, checked: chosen.includes(name), onchange }), label);
}

function runEntry(run, chosen) {
  const progress = `${number(run.step)}${run.max_steps ? ` of ${number(run.max_steps)}` : ""} steps`;
  const date = new Date(run.written * 1000), isToday = date.toDateString() === new Date().toDateString();
  const written = date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "short" });
  return h("li", { "--run": run.color },
    toggle("runs", chosen, run.name, h("b.run", run.name)),
    h("div.soft", `${progress} · ${run.finished ? "finished" : `updated ${written}`}`),
    h("div.links",
      h("a", { href: link("step", { run: run.name, step: "latest" }) }, "Latest step"),
      h("a", { href: link("search", { run: run.name }) }, "Search")),
    notice(run.problem));
}

export function curvesView() {
  const runList = h("ul.runs"), metricList = h("div.metrics"), toolbar = h("div.toolbar"), charts = h("div.charts");
  const filter = h("input", { type: "search", placeholder: "Filter metrics", "aria-label": "Filter metrics", oninput: applyFilter });
  const hasMoved = changeDetector(), hasChanged = changeDetector();

  function applyFilter() {
    for (const label of metricList.children) label.hidden = !label.textContent.toLowerCase().includes(filter.value.toLowerCase());
  }

  async function show(state, signal) {
    const runs = (await ask("runs", {}, signal)).map((run, at) => ({ ...run, color: `var(--color-${at % COLORS})` }));
    const chosen = state.runs ?? runs.toSorted((a, b) => b.written - a.written).slice(0, COLORS).map((run) => run.name);
    const shown = runs.filter((run) => chosen.includes(run.name));
    const absent = chosen.filter((name) => name && !shown.some((run) => run.name === name));
    const curves = await Promise.all(shown.map((run) => ask("curves", { run: run.name, metrics: state.metrics }, signal)));
    const titles = Object.assign({}, ...curves.map((each) => each.titles));
    const metrics = state.metrics?.filter(Boolean) ?? [...new Set(curves.flatMap((each) => Object.keys(each.points)))];
    const names = [...new Set([...metrics, ...curves.flatMap((each) => each.names)])].sort();
    const inRange = ([step]) => !(step < Number(state.from) || step > Number(state.to));

    fill(runList, runs.map((run) => runEntry(run, chosen)));
    if (!hasChanged(state, shown.map((run) => run.color), curves)) return;
    fill(metricList, names.map((name) => toggle("metrics", metrics, name, h("span", name))));
    applyFilter();
    if (hasMoved(state)) fill(toolbar,
      h("span.soft.grow", "Click a point to read its rollouts. Drag to zoom."),
      (state.from || state.to) && button(`Steps ${state.from ?? 0} to ${state.to ?? "the last"} ✕`, link("curves", { from: null, to: null })),
      state.metrics && button("Default metrics", link("curves", { metrics: null })),
      select("Smoothing", SMOOTHING, state.smooth, (smooth) => go("curves", { smooth })),
      select("Scale", { "": "Linear scale", 1: "Log scale where wide" }, state.log, (log) => go("curves", { log })));
    fill(charts,
      absent.length > 0 && notice(`This dashboard doesn't serve ${absent.join(", ")}.`),
      !metrics.length && h("p.empty", names.length || !shown.length ? "Choose runs and metrics." : "No step has been logged yet."),
      metrics.map((name) => {
        const lines = shown.map((run, at) => ({ run: run.name, color: run.color, points: curves[at].points[name]?.filter(inRange) }));
        return chart(name, titles[name], lines.filter((line) => line.points?.length), {
          log: state.log,
          smooth: Number(state.smooth ?? 0),
          open: (run, step) => go("step", { run, step, eval: /^(time\/)?eval\b/.test(name) ? 1 : null }),
          zoom: (from, to) => go("curves", { from: Math.max(from, 0), to }),
        });
      }));
  }

  const side = h("aside", h("section.card", h("h2", "Runs"), runList), h("section.card", h("h2", "Metrics"), filter, metricList));
  return { element: h("div.split", side, h("div", toolbar, charts)), show, live: true };
}
