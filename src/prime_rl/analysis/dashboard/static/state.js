// What the page shows is all in its address, after the #. So links can be shared, and Back works.

const LISTS = ["runs", "metrics"];

// The keys of each level of the page. A link to one level keeps those above it, so the way back up loses nothing.
const CURVES = [...LISTS, "smooth", "log", "from", "to"];
const SEARCH = [...CURVES, "run", "find"];
const STEP = [...SEARCH, "step", "eval", "q", "source", "only", "sort", "page"];
const ROLLOUT = [...STEP, "rollout", "tab"];
const TOKEN = [...ROLLOUT, "token", "ids"];
const LEVELS = { curves: CURVES, search: SEARCH, step: STEP, rollout: ROLLOUT, token: TOKEN };

export function readState() {
  const params = new URLSearchParams(location.hash.slice(1));
  const entry = (key) => [key, LISTS.includes(key) ? params.getAll(key) : params.get(key)];
  return Object.fromEntries([...params.keys()].map(entry));
}

function encode(values) {
  const pairs = Object.entries(values).flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  return String(new URLSearchParams(pairs.filter(([, value]) => value != null))).replaceAll("%2F", "/");
}

/** The address of a level, with some keys changed. null removes a key. */
export function link(level, changes = {}) {
  const state = { ...readState(), ...changes };
  return "#" + encode(Object.fromEntries(LEVELS[level].map((key) => [key, state[key]])));
}

export function go(level, changes) {
  location.hash = link(level, changes);
}

/** The server has answered, but not with what was asked for. */
export class Refusal extends Error {}

export async function ask(route, query, signal) {
  const reply = await fetch(`api/${route}?${encode(query)}`, { signal });
  if (!reply.ok) throw new Refusal(await reply.text());
  return reply.json();
}

/** Tells whether its arguments differ from the last ones. Drawing for nothing would close menus and end selections. */
export function changeDetector() {
  let last;
  return (...values) => last !== (last = JSON.stringify(values));
}

export const stepName = (step, isEval) => (isEval ? `Eval at step ${step}` : `Step ${step}`);
export const stepKeys = (place) => ({ step: place.step, eval: place.is_eval ? 1 : null, page: null });
