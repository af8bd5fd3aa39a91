// One step or eval: what its rollouts came to, and its groups, a page at a time.

import { button, fill, h, notice, searchForm, select, stat, stepper } from "./dom.js";
import { ask, changeDetector, go, link, stepKeys, stepName } from "./state.js";
import { count, marked, number, percent, quoted, signed } from "./text.js";

const ORDERS = { "": "As sampled", worst: "Worst first", best: "Best first", spread: "Widest spread first" };
const KINDS = {
  "": "All rollouts",
  truncated: "Cut off",
  dropped: "Dropped",
  no_signal: "No signal",
  malformed: "Malformed tool calls",
};
const KEY = "Each box is a rollout with its reward. An orange edge means that it was cut off, ✕ that it was dropped.";

const change = (key) => (value) => go("step", { [key]: value, page: null });

function heading({ place, previous, next, other }, isFollowing) {
  const to = (target) => target && link("step", stepKeys(target));
  const onchange = ({ target }) => target.value && go("step", stepKeys({ ...place, step: target.value }));
  const input = h("input", { type: "number", id: "step", min: 0, value: place.step, "aria-label": "Step", onchange });
  const toOther = other && link("step", { ...stepKeys(other), source: null });
  return h("div.toolbar",
    h("h1.grow", stepName(place.step, place.is_eval)),
    other && button(other.is_eval ? "Its eval" : "Its training rollouts", toOther),
    stepper(to(previous), to(next), input),
    isFollowing ? button("Following the run") : button("Latest", to({ ...place, step: "latest" })));
}

function histogram({ histogram: amounts, low, high }) {
  const bar = (amount) => h("i", { "--share": amount / Math.max(...amounts), title: count(amount, "rollout") });
  return h("div.histogram",
    h("div.bars", amounts.map(bar)),
    h("div.ends", h("span", number(low)), "reward", h("span", number(high))));
}

function summary(totals) {
  return h("section.card.stats",
    stat(`rollouts in ${count(totals.groups, "group")}`, number(totals.rollouts)),
    stat(totals.sampling ? `mean reward, ${totals.sampling}` : "mean reward", number(totals.reward)),
    Object.entries(totals.rewards).map(([name, mean]) => stat(name, number(mean))),
    totals.no_signal != null && stat("groups with no signal", percent(totals.no_signal)),
    totals.truncated != null && stat("cut off", percent(totals.truncated)),
    Object.entries(totals.dropped).map(([reason, amount]) => stat(`dropped: ${reason}`, number(amount))),
    totals.failed_score != null && stat("score of a dropped rollout", number(totals.failed_score)),
    totals.histogram.length > 0 && histogram(totals));
}

function filters({ sources }, { source, only, sort, q }) {
  const choices = { "": "All sources", ...Object.fromEntries([...sources, source].filter(Boolean).map((s) => [s, s])) };
  return [
    (source || sources.length > 1) && select("Source", choices, source, change("source")),
    select("Kind", KINDS, only, change("only")),
    select("Order", ORDERS, sort, change("sort")),
    button("Search the run", link("search", { find: q })),
  ];
}

function chip(row, href, { low, high }) {
  const kinds = [row.dropped && "dropped", row.finish_reason === "length" && "truncated", !row.matches && "faint"];
  const advantage = row.advantage == null ? "" : `, advantage ${signed(row.advantage)}`;
  const attributes = {
    href,
    class: kinds.filter(Boolean).join(" "),
    title: row.dropped ? `Dropped: ${row.dropped}` : `Reward ${number(row.reward)}${advantage}`,
    "--share": low < high && row.reward != null ? (row.reward - low) / (high - low) : 0,
  };
  return h("a.chip", attributes, row.dropped ? "✕" : number(row.reward && Number(row.reward.toFixed(2))));
}

function groupRow(group, { place, totals }, query) {
  const to = (index) => link("rollout", { step: place.step, eval: place.is_eval ? 1 : null, rollout: index });
  const range = { low: Math.min(...totals.map(({ low }) => low)), high: Math.max(...totals.map(({ high }) => high)) };
  return h("li.group",
    h("a.texts", { id: `rollout:${group.shown}`, href: to(group.shown) },
      h("div.soft", `${group.source} · group ${group.number} `, group.no_signal && h("span.flag", "no signal")),
      h("div.text.prompt", marked(group.prompt, query)),
      quoted(group.excerpt, query)),
    h("div.chips", group.rollouts.map((row) => chip(row, to(row.index), range))),
    h("div.mean", h("b", number(group.reward)), h("div.soft", "mean")));
}

function pager({ page, pages }, remark) {
  const turn = (label, to) => button(label, to >= 1 && to <= pages && link("step", { page: to }));
  return h("div.toolbar", { onclick: (event) => event.target.href && scrollTo(0, 0) },
    h("span.soft.grow", remark),
    pages > 1 && [turn("Previous", page - 1), h("span.soft", `Page ${page} of ${pages}`), turn("Next", page + 1)]);
}

function groupList(data, query) {
  if (!data.groups.length) return h("p.empty", "No rollout of this step matches.");
  return [
    pager(data, `${count(data.matched_rollouts, "rollout")} in ${count(data.matched_groups, "group")}`),
    h("ul.card.rows", data.groups.map((group) => groupRow(group, data, query))),
    pager(data, KEY),
  ];
}

export function stepView() {
  const [form, input] = searchForm("Search this step", change("q"));
  const [top, menus, list] = [h("div"), h("span.filters"), h("div")];
  const [hasChanged, isNewQuery] = [changeDetector(), changeDetector()];
  const toolbar = h("div.toolbar", form, menus);

  async function show(state, signal) {
    const { run, step, q, source, only, sort, page } = state;
    const query = { run, step: step === "latest" ? null : step, eval: state.eval, q, source, only, sort, page };
    const data = await ask("step", query, signal);
    if (!hasChanged(state, data)) return;
    if (isNewQuery(q)) input.value = q ?? "";
    toolbar.hidden = list.hidden = !data.sources.length;
    fill(top, heading(data, step === "latest"), notice(data.notice), data.totals.map(summary));
    fill(menus, filters(data, state));
    fill(list, groupList(data, q));
  }

  return { element: h("div", top, toolbar, list), show, live: true };
}
