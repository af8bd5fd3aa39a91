// Numbers and model text, made readable.

import { h } from "./dom.js";

export function number(value) {
  if (value == null) return "–";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return (Math.round(value) + 0).toLocaleString("en");
  return Math.abs(value) < 0.001 ? Number(value.toPrecision(3)).toExponential() : String(Number(value.toPrecision(4)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function percent(share) {
  return `${number(Number(share < 0.001 ? (share * 100).toPrecision(1) : (share * 100).toFixed(1)))}%`;
}

// Control characters, and those that are unseen or turn the direction of the text after them.
const UNSEEN = /[^\P{Cc}\n\t]|[\u200b\u202a-\u202e\u2066-\u2069\ufeff]/gu;

export function printable(text) {
  return text.replace(UNSEEN, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** A token with its white space in sight. */
export function visible(text) {
  return printable(text).replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→") || "∅";
}

/** Text with each match of a search marked. */
export function marked(text, query) {
  if (!query) return printable(text);
  const pattern = new RegExp(`(${query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((part, at) => (at % 2 ? h("mark", printable(part)) : printable(part)));
}

/** A line of a rollout. One that is not from a reply says where it is from. */
export function quoted({ label, text }, query) {
  if (label === "reply") return h("div.text.reply", text ? marked(text, query) : "(no reply)");
  return h("div.text.passage", h("span.flag", printable(label)), " ", marked(text, query));
}

/** A message's text. White space at its edges fails many a comparison, so that is put in sight. */
export function withEdges(text, query) {
  const start = text.length - text.trimStart().length;
  const end = Math.max(start, text.trimEnd().length);
  const edge = (blank) => blank && h("span.edge", { title: "White space" }, visible(blank));
  return [edge(text.slice(0, start)), marked(text.slice(start, end), query), edge(text.slice(end))];
}
