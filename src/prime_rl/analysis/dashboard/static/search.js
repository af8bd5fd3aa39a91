// Searching a whole run, newest step first. The server answers a little at a time, and leaving the view stops it.

import { fill, h, notice, searchForm } from "./dom.js";
import { ask, go, link, stepKeys, stepName } from "./state.js";
import { count, number, quoted } from "./text.js";

const STEPS_AT_A_TIME = 30; // with matches
let last; // the latest search, as far as it has got. Back from one of its hits finds it as it was left

function result({ place, matches, first }, query) {
  const keys = { ...stepKeys(place), q: query };
  const id = (row) => `hit:${place.step}:${place.is_eval}:${row.index}`;
  const quote = (row) => h("a.entry", { id: id(row), href: link("rollout", { ...keys, rollout: row.index }) },
    quoted(row.excerpt, query),
    h("span", { title: "Reward" }, row.dropped ? "dropped" : number(row.reward)));
  return h("li.result",
    h("a", { href: link("step", keys) },
      h("b", stepName(place.step, place.is_eval)),
      h("div.soft", count(matches, "rollout"))),
    h("div", first.map(quote)));
}

function progress({ steps, left, total, incomplete }) {
  const searched = `${number(total - left - incomplete)} of ${number(total)} steps and evals`;
  const inPart = incomplete ? `, and ${number(incomplete)} only in part` : "";
  return `Searched ${searched}${inPart}: ${number(steps.length)} with matches.`;
}

function whyIncomplete({ incomplete }) {
  return incomplete > 0 && notice("Where transcripts are deleted, damaged or were never written, "
    + "only the few rollouts that are left can be searched. "
    + "A run keeps transcripts within `orchestrator.transcripts.max_bytes`.");
}

export function searchView() {
  const [form, input] = searchForm("Search every conversation and row of the run", submit);
  const [title, status, results] = [h("h1.grow"), h("div"), h("ul.card.rows")];
  const say = (text, ...more) => fill(status, h("div.toolbar", h("span.soft", text), more));

  function submit(find) {
    last = null; // a live run may have more by now
    if (link("search", { find }) === location.hash) dispatchEvent(new Event("refresh"));
    else go("search", { find });
  }

  function report(search, signal) {
    const onclick = () => scan(search, signal, search.steps.length + STEPS_AT_A_TIME);
    const isPaused = search.left > 0 && search.steps.length >= search.enough;
    say(progress(search), isPaused && h("button.button", { onclick }, "Search further back"));
    status.append(whyIncomplete(search) || "");
  }

  async function scan(search, signal, enough) {
    search.enough = enough;
    say("Searching…");
    try {
      while (search.left !== 0 && search.steps.length < enough) {
        const { run, q, before } = search;
        const { steps, incomplete, ...rest } = await ask("search", { run, q, before }, signal);
        Object.assign(search, rest, { steps: [...search.steps, ...steps], incomplete: search.incomplete + incomplete });
        results.append(...steps.map((step) => result(step, search.q)));
        report(search, signal);
      }
      report(search, signal);
    } catch (failure) {
      if (!signal.aborted) fill(status, notice(failure.message));
    }
  }

  function show({ run, find: q }, signal) {
    input.value = q ?? "";
    fill(title, `Search ${run}`);
    if (last?.run !== run || last.q !== q) last = { run, q, steps: [], incomplete: 0, enough: STEPS_AT_A_TIME };
    fill(results, last.steps.map((step) => result(step, q)));
    say("Type some text and press Enter. Case is ignored.");
    if (q) scan(last, signal, last.enough);
    else setTimeout(() => input.focus());
  }

  return { element: h("div", h("div.toolbar", title), h("div.toolbar", form), status, results), show };
}
