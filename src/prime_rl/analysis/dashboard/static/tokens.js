// A rollout's tokens, shaded by probability, and the mask of the chosen one.

import { fill, h, notice, stat, stepper } from "./dom.js";
import { ask, link } from "./state.js";
import { count, number, percent, printable, signed, visible } from "./text.js";

const FIRST_IDS = 50;
const NEW_SEQUENCE = "The history was rewritten, so a new sequence starts here.";
const KEY = "A stronger shade is a less likely token, and a dotted one had a mask of one id. Grey is not sampled. "
  + "A token shown as … begins the next character.";

function tokenElement({ text, in_text, sampled, probability, mask_size, starts_sequence, advantage }, href) {
  const shown = printable(in_text ?? text).replaceAll("\n", "↵") || (text ? sampled && "…" : "∅");
  const facts = [probability != null && percent(probability), mask_size && `mask of ${count(mask_size, "id")}`];
  if (advantage != null) facts.push(`advantage ${signed(advantage)}`);
  const attributes = {
    href,
    title: facts.filter(Boolean).join(", "),
    class: mask_size === 1 && "single",
    "--share": 1 - (probability ?? 0.8),
  };
  return [
    starts_sequence && h("div.soft.break", NEW_SEQUENCE),
    sampled ? h("a.token", attributes, shown) : h("span.given", shown),
    text.includes("\n") && "\n",
  ];
}

function maskEntry({ text, id, probability, drawn }) {
  return h("li", { "aria-current": drawn, "--share": probability ?? 0 },
    h("span.text", visible(text)),
    h("span.soft", id),
    h("span", probability != null && percent(probability)));
}

function maskPanel(token, mask, neighbours) {
  const to = (index) => index != null && link("token", { token: index, ids: null });
  const rest = mask.ids.length && token.mask_size - mask.ids.length;
  const more = mask.has_more && h("a", { href: link("token", { ids: mask.ids.length * 10 }) }, "Show more");
  return [
    h("div.toolbar", h("h1.text.grow", visible(token.text)), stepper(...neighbours.map(to))),
    h("div.stats",
      token.probability != null && stat("probability", percent(token.probability)),
      token.mask_size && stat("mask size", number(token.mask_size)),
      token.advantage != null && stat("advantage", signed(token.advantage)),
      token.id != null && stat("id", token.id)),
    h("ol.mask", mask.ids.map(maskEntry)),
    rest > 0 && h("p.entry", h("span.soft", `and ${number(rest)} more`), more),
    notice(mask.notice),
  ];
}

export function tokensView(address) {
  const element = h("div", h("p.empty", "Reading the batch…"));
  const [text, panel] = [h("div.text.tokens"), h("aside.card.panel")];
  let tokens, sampled;

  async function load(signal) {
    const data = await ask("tokens", address, signal);
    const base = link("rollout");
    tokens = data.tokens;
    sampled = tokens.flatMap((token, index) => (token.sampled ? [index] : []));
    fill(text, tokens.map((token, index) => tokenElement(token, `${base}&token=${index}`)));
    const inspector = h("div.inspector", h("section.card", text, h("p.soft.key", KEY)), panel);
    fill(element, notice(data.notice), sampled.length > 0 && inspector);
  }

  async function choose(state, signal) {
    const at = Math.max(sampled.indexOf(Number(state.token)), 0);
    const mask = await ask("mask", { ...address, token: sampled[at], ids: state.ids ?? FIRST_IDS }, signal);
    const chosen = text.querySelectorAll(".token")[at];
    text.querySelector("[aria-current]")?.removeAttribute("aria-current");
    chosen.ariaCurrent = true;
    fill(panel, maskPanel(tokens[sampled[at]], mask, [sampled[at - 1], sampled[at + 1]]));
    if (state.token) chosen.scrollIntoView({ block: "nearest" });
  }

  async function show(state, signal) {
    try {
      if (!tokens) await load(signal);
      if (sampled.length) await choose(state, signal);
    } catch (failure) {
      if (!signal.aborted) fill(tokens ? panel : element, notice(failure.message));
    }
  }

  return { element, show };
}
