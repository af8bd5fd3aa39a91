// A rollout's tokens, shaded by probability, and the mask of the chosen one.

import { button, fill, h, notice, stat } from "./dom.js";
import { ask, link } from "./state.js";
import { count, number, percent, printable, visible } from "./text.js";

const FIRST_IDS = 50;

function tokenElement(token, index, base) {
  const text = printable(token.text).replaceAll("\n", "↵") || "∅", end = token.text.includes("\n") && "\n";
  const start = token.starts_sequence && h("div.soft.break", "The history was rewritten, so a new sequence starts here.");
  if (!token.sampled) return [start, h("span.given", text), end];
  const facts = [token.probability != null && percent(token.probability), token.mask_size && `mask of ${count(token.mask_size, "id")}`];
  return [h("a.token", {
    href: `${base}&token=${index}`,
    title: facts.filter(Boolean).join(", "),
    class: token.mask_size === 1 && "single",
    "--share": 1 - (token.probability ?? 0.7),
  }, text), end];
}

function maskPanel(token, mask, neighbours) {
  const to = (index) => index != null && link("token", { token: index, ids: null });
  const rest = (token.mask_size ?? 0) - mask.ids.length;
  return [
    h("div.toolbar", h("h1.text.grow", visible(token.text)), button("←", to(neighbours[0]), "prev"), button("→", to(neighbours[1]), "next")),
    h("div.stats",
      token.probability != null && stat("probability", percent(token.probability)),
      token.mask_size && stat("mask size", number(token.mask_size)),
      token.id != null && stat("id", token.id)),
    h("ol.mask", mask.ids.map((each) => h("li", { "aria-current": each.drawn, "--share": each.probability ?? 0 },
      h("span.text", visible(each.text)), h("span.soft", each.id), h("span", each.probability != null && percent(each.probability))))),
    rest > 0 && mask.ids.length > 0 && h("p", mask.has_more ? h("a", { href: link("token", { ids: mask.ids.length * 10 }) }, `Show more of the other ${number(rest)}`) : `and ${number(rest)} more`),
    notice(mask.notice),
  ];
}

export function tokensView(address) {
  const element = h("div", h("p.empty", "Reading the batch…")), text = h("div.text.tokens"), panel = h("aside.card.panel");
  let tokens, sampled;

  async function load(signal) {
    const data = await ask("tokens", address, signal), base = link("rollout");
    tokens = data.tokens;
    sampled = tokens.flatMap((token, index) => (token.sampled ? [index] : []));
    fill(text, tokens.map((token, index) => tokenElement(token, index, base)));
    const key = h("p.soft.key", tokens.some((token) => token.probability != null) && "The stronger the shade, the less likely the token was. ",
      "Grey text was given to the model. A dotted token had a mask of one id.");
    fill(element, notice(data.notice), sampled.length > 0 && h("div.inspector", h("section.card", text, key), panel));
  }

  async function choose(state, signal) {
    if (!tokens) await load(signal);
    if (!sampled.length) return;
    const at = Math.max(sampled.indexOf(Number(state.token)), 0);
    const mask = await ask("mask", { ...address, token: sampled[at], ids: state.ids ?? FIRST_IDS }, signal);
    text.querySelector("[aria-current]")?.removeAttribute("aria-current");
    text.querySelectorAll(".token")[at].ariaCurrent = true;
    fill(panel, maskPanel(tokens[sampled[at]], mask, [sampled[at - 1], sampled[at + 1]]));
  }

  const show = (state, signal) => choose(state, signal).catch((failure) => signal.aborted || fill(tokens ? panel : element, notice(failure.message)));
  return { element, show };
}
