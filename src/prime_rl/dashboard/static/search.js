// Searching a whole run, newest step first. The server answers a little at a time, and leaving the view stops it.

import { fill, h, notice, searchForm } from "./dom.js";
import { ask, go, link, stepKeys, stepName } from "./state.js";
import { count, marked, number } from "./text.js";

const STEPS_AT_A_TIME = 30; // with matches

function result({ place, matches, first }, query) {
  const keys = { ...stepKeys(place), q: query };
  const quote = (row) => h("a.entry", { href: link("rollout", { ...keys, rollout: row.index }) },
    h("span.text.reply", marked(row.reply, query)),
    h("span", { title: "Reward" }, row.dropped ? "dropped" : number(row.reward)));
  return h("li.result",
    h("a", { href: link("step", keys) },
      h("b", stepName(place.step, place.is_eval)),
      h("div.soft", count(matches, "rollout"))),
    h("div", first.map(quote)));
}

export function searchView() {
  const [form, input] = searchForm("Search every conversation and row of the run", (find) => go("search", { find }));
  const [title, status, results] = [h("h1.grow"), h("div.toolbar"), h("ul.card.rows")];
  const say = (text, ...more) => fill(status, h("span.soft", text), more);

  async function scan(state, signal, before) {
    const enough = results.children.length + STEPS_AT_A_TIME;
    let progress;
    say("Searching…");
    try {
      do {
        const slice = await ask("search", { run: state.run, q: state.find, before }, signal);
        results.append(...slice.steps.map((step) => result(step, state.find)));
        before = slice.before;
        const searched = `${number(slice.total - slice.left)} of ${number(slice.total)} steps and evals`;
        say((progress = `Searched ${searched}: ${number(results.children.length)} with matches.`));
      } while (before != null && results.children.length < enough);
    } catch (failure) {
      return signal.aborted || fill(status, notice(failure.message));
    }
    const onclick = () => scan(state, signal, before);
    if (before != null) say(progress, h("button.button", { onclick }, "Search further back"));
  }

  function show(state, signal) {
    input.value = state.find ?? "";
    fill(title, `Search ${state.run}`);
    fill(results);
    say("Type some text and press Enter. Case is ignored.");
    if (state.find) scan(state, signal);
    else setTimeout(() => input.focus());
  }

  return { element: h("div", h("div.toolbar", title), h("div.toolbar", form), status, results), show };
}
