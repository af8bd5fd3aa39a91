// Searching a whole run, newest step first. The server answers a little at a time, and leaving the view stops it.

import { fill, h, notice, searchForm } from "./dom.js";
import { ask, go, link, stepKeys, stepName } from "./state.js";
import { count, marked, number } from "./text.js";

const STEPS_AT_A_TIME = 30; // with matches

function result({ place, matches, first }, query) {
  const keys = { ...stepKeys(place), q: query };
  return h("li.result",
    h("a", { href: link("step", keys) }, h("b", stepName(place.step, place.is_eval)), h("div.soft", count(matches, "rollout"))),
    h("div", first.map((hit) => h("a.entry", { href: link("rollout", { ...keys, rollout: hit.index }) },
      h("span.text.reply", marked(hit.reply, query)), h("span", { title: "Reward" }, hit.dropped ? "dropped" : number(hit.reward))))));
}

export function searchView() {
  const [form, input] = searchForm("Search every conversation and row of the run", (find) => go("search", { find }));
  const title = h("h1.grow"), status = h("div.toolbar"), results = h("ul.card.rows");

  async function scan(state, signal, before) {
    const enough = results.children.length + STEPS_AT_A_TIME;
    try {
      do {
        const found = await ask("search", { run: state.run, q: state.find, before }, signal);
        results.append(...found.steps.map((step) => result(step, state.find)));
        before = found.before;
        fill(status,
          h("span.soft", `Searched ${number(found.total - found.left)} of ${number(found.total)} steps and evals: ${number(results.children.length)} with matches.`),
          before != null && results.children.length >= enough && h("button.button", { onclick: (event) => (event.target.remove(), scan(state, signal, before)) }, "Search further back"));
      } while (before != null && results.children.length < enough);
    } catch (failure) {
      if (!signal.aborted) fill(status, notice(failure.message));
    }
  }

  function show(state, signal) {
    input.value = state.find ?? "";
    fill(title, `Search ${state.run}`);
    fill(results);
    fill(status, h("span.soft", state.find ? "Searching…" : "Type some text and press Enter. Case is ignored."));
    if (state.find) scan(state, signal);
    else setTimeout(() => input.focus());
  }

  return { element: h("div", h("div.toolbar", title), h("div.toolbar", form), status, results), show };
}
