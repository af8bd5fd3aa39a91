// One step or eval: what its rollouts came to, and its groups, a page at a time.

import { button, fill, h, notice, searchForm, select, stat } from "./dom.js";
import { ask, changeDetector, go, link, stepKeys, stepName } from "./state.js";
import { count, marked, number, percent, signed } from "./text.js";

const ORDERS = { "": "As played", worst: "Worst first", best: "Best first", spread: "Widest spread first" };
const KINDS = { "": "All rollouts", truncated: "Cut off", dropped: "Dropped", no_signal: "No signal", malformed: "Malformed tool calls" };

function heading(state, { place, previous, next, other }) {
  const to = (target) => target && link("step", stepKeys(target));
  const onchange = (event) => event.target.value && go("step", { step: event.target.value, page: null });
  return [
    h("h1.grow", stepName(place.step, place.is_eval)),
    other && button(other.is_eval ? "Its eval" : "Its training rollouts", link("step", { ...stepKeys(other), source: null })),
    h("div.stepper",
      button("←", to(previous), "prev"),
      h("input", { type: "number", id: "step", min: 0, value: place.step, "aria-label": "Go to step", onchange }),
      button("→", to(next), "next")),
    button(state.step === "latest" ? "Following the run" : "Latest", state.step !== "latest" && link("step", { step: "latest", page: null })),
  ];
}

function summary(totals) {
  const tallest = Math.max(...totals.histogram);
  const bars = totals.histogram.map((amount) => h("i", { "--share": amount / tallest, title: count(amount, "rollout") }));
  return h("section.card.stats",
    stat(`rollouts in ${count(totals.groups, "group")}`, number(totals.rollouts)),
    stat("mean reward", number(totals.reward)),
    Object.entries(totals.rewards).map(([name, mean]) => stat(name, number(mean))),
    totals.no_signal != null && stat("groups with no signal", percent(totals.no_signal)),
    totals.truncated != null && stat("cut off", percent(totals.truncated)),
    Object.entries(totals.dropped).map(([reason, amount]) => stat(`dropped: ${reason}`, number(amount))),
    totals.low < totals.high && h("div.histogram", h("div.bars", bars), h("div.ends", h("span", number(totals.low)), "reward", h("span", number(totals.high)))));
}

function groupRow(group, { place, totals }, query) {
  const to = (index) => link("rollout", { step: place.step, eval: place.is_eval ? 1 : null, rollout: index });
  const chip = (row) => h("a.chip", {
    href: to(row.index),
    class: [row.dropped && "dropped", row.finish_reason === "length" && "truncated", !row.matches && "faint"].filter(Boolean).join(" "),
    title: row.dropped ? `Dropped: ${row.dropped}` : `Reward ${number(row.reward)}, advantage ${signed(row.advantage)}`,
    "--share": totals.low < totals.high ? (row.reward - totals.low) / (totals.high - totals.low) : 0.3,
  }, row.dropped ? "✕" : number(row.reward == null ? null : Number(row.reward.toFixed(2))));
  return h("li.group",
    h("a.texts", { href: to(group.shown) },
      h("div.soft", `${group.source} · group ${group.number} `, group.no_signal && h("span.flag", "no signal")),
      h("div.text.prompt", marked(group.prompt, query)),
      h("div.text.reply", marked(group.excerpt, query) || "(no reply)")),
    h("div.chips", group.rollouts.map(chip)),
    h("div.mean", h("b", number(group.reward)), h("div.soft", "mean")));
}

export function stepView() {
  const change = (key) => (value) => go("step", { [key]: value, page: null });
  const [form, input] = searchForm("Search this step", change("q"));
  const top = h("div"), filters = h("span.filters"), list = h("div");
  const toolbar = h("div.toolbar", form, filters);
  const hasChanged = changeDetector(), isNewQuery = changeDetector();

  async function show(state, signal) {
    const { run, step, q, source, only, sort, page } = state;
    const data = await ask("step", { run, step: step === "latest" ? null : step, eval: state.eval, q, source, only, sort, page }, signal);
    if (!hasChanged(state, data)) return;
    if (isNewQuery(q)) input.value = q ?? "";
    const turn = (label, to) => button(label, to >= 1 && to <= data.pages && link("step", { page: to }));
    const pager = () => data.pages > 1 && [turn("Previous", data.page - 1), h("span.soft", `Page ${data.page} of ${data.pages}`), turn("Next", data.page + 1)];
    const sources = Object.fromEntries([["", "All sources"], ...[...data.sources, source].filter(Boolean).map((name) => [name, name])]);
    toolbar.hidden = !data.sources.length;
    fill(top, h("div.toolbar", heading(state, data)), notice(data.notice), data.totals.rollouts > 0 && summary(data.totals));
    fill(filters,
      Object.keys(sources).length > (source ? 1 : 2) && select("Source", sources, source, change("source")),
      select("Kind", KINDS, only, change("only")),
      select("Order", ORDERS, sort, change("sort")),
      button("Search the run", link("search", { find: q })));
    fill(list, !toolbar.hidden && [
      h("div.toolbar", h("span.soft.grow", `${count(data.matched_rollouts, "rollout")} in ${count(data.matched_groups, "group")}`), pager()),
      data.groups.length ? h("ul.card.rows", data.groups.map((group) => groupRow(group, data, q))) : h("p.empty", "No rollout of this step matches."),
      h("div.toolbar", { onclick: (event) => event.target.href && scrollTo(0, 0) },
        h("span.soft.grow", "Each box is a rollout with its reward. An orange edge means that it was cut off, and ✕ that it was dropped."), pager()),
    ]);
  }

  return { element: h("div", top, toolbar, list), show, live: true };
}
