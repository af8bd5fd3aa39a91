// Shows the view that the address names, and keeps it up to date while a run goes on.

import { curvesView } from "./curves.js";
import { fill, h } from "./dom.js";
import { rolloutView } from "./rollout.js";
import { searchView } from "./search.js";
import { ask, link, readState, stepName } from "./state.js";
import { stepView } from "./step.js";

const POLL_MS = 2000;
const find = (selector) => document.querySelector(selector);
const [main, trail, error, connection] = ["main", "#trail", "#error", "#connection"].map(find);
const left = new Map(); // by address: how far the page was scrolled, and what had the focus

// A view is made once and then shown again for each new state, so its inputs keep their focus.
// It has an `element`, `show(state, signal)` and, if a run's progress can change it, `live`.
// Its `reveal(isFirstVisit)`, if it has one, scrolls to what was asked for.
let view, makeView, pending;

function viewOf(state) {
  if (!state.run) return curvesView;
  if (!state.step) return searchView;
  return state.rollout ? rolloutView : stepView;
}

function showTrail(state) {
  const places = [
    ["Curves", link("curves")],
    state.run && [state.run, link("curves", { runs: [state.run] })],
    state.run && (state.find || !state.step) && ["Search", link("search")],
    state.step && [state.step === "latest" ? "Latest step" : stepName(state.step, state.eval), link("step")],
    state.rollout && [`Rollout ${state.rollout}`, link("rollout")],
  ].filter(Boolean);
  fill(trail, h("b", "prime_rl"), places.map(([name, href]) => h("a", { href }, name)));
  document.title = [...places.slice(state.run ? 1 : 0).map(([name]) => name).reverse(), "prime_rl"].join(" · ");
}

async function render({ moved }) {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  const state = readState();
  const before = moved && left.get(location.hash);
  if (makeView !== viewOf(state)) view = (makeView = viewOf(state))();
  if (moved) main.ariaBusy = true;
  showTrail(state);
  try {
    const focused = document.activeElement.id;
    await view.show(state, signal);
    const isNew = !view.element.isConnected;
    if (isNew) fill(main, view.element);
    if (moved) scrollTo(0, before?.scroll ?? (isNew ? 0 : scrollY));
    view.reveal?.(isNew && !before);
    document.getElementById(isNew ? before?.focused : focused)?.focus({ preventScroll: true });
    error.hidden = true;
  } catch (failure) {
    if (signal.aborted) return;
    fill(error, failure.message).hidden = false;
    if (moved) fill(main);
  }
  main.ariaBusy = false;
}

async function poll(before) {
  let now = before;
  try {
    if (!document.hidden) {
      now = JSON.stringify(await ask("runs", {}));
      fill(connection);
      if (main.matches("[aria-busy=true], :active")) now = before; // try again after the load or the drag
      else if (now !== before && (view.live || !error.hidden)) await render({ moved: false });
    }
  } catch {
    now = null;
    fill(connection, "The dashboard is not answering");
  }
  setTimeout(poll, POLL_MS, now);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", (event) => {
  left.set(new URL(event.oldURL).hash, { scroll: scrollY, focused: document.activeElement.id });
  render({ moved: true });
});
addEventListener("refresh", () => render({ moved: false }));
addEventListener("keydown", (event) => {
  const rel = { ArrowLeft: "prev", ArrowRight: "next" }[event.key];
  if (!rel || event.altKey || event.metaKey || event.shiftKey || event.target.matches("input, select")) return;
  [...main.querySelectorAll(`a[rel=${rel}]`)].at(-1)?.click();
});
render({ moved: true });
setTimeout(poll, POLL_MS);
