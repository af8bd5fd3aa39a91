// One rollout beside the rest of its group: its rewards, its row, and its conversation or its tokens.

import { fill, h, notice, stat, stepper } from "./dom.js";
import { ask, link } from "./state.js";
import { count, marked, number, printable, signed, withEdges } from "./text.js";
import { tokensView } from "./tokens.js";

const to = (row) => row && link("rollout", { rollout: row.index });

function flags(row) {
  return [
    row.dropped && h("span.flag.bad", `dropped: ${row.dropped}`),
    row.finish_reason === "length" && h("span.flag.warn", "cut off"),
    row.malformed_tool_calls > 0 && h("span.flag.warn", count(row.malformed_tool_calls, "malformed tool call")),
    row.agent !== "agent" && h("span.flag", row.agent),
  ];
}

function sibling(row, isCurrent) {
  const tone = row.advantage > 0 ? "up" : row.advantage < 0 ? "down" : "soft";
  return h("li", h("a", { href: to(row), "aria-current": isCurrent },
    h("div.entry",
      h("span", h("b", number(row.reward)), " ", flags(row)),
      row.advantage != null && h("span", { class: tone }, signed(row.advantage))),
    h("div.text", printable(row.excerpt.text) || "(no reply)")));
}

function siblings({ source, number: groupNumber, group, row }) {
  return [
    h("h2", `${source} · group ${groupNumber}`),
    h("div.entry.soft", h("span", "reward"), group.some((each) => each.advantage != null) && h("span", "advantage")),
    h("ul.rows", group.map((each) => sibling(each, each.index === row.index))),
  ];
}

function heading({ group, row, is_sample }) {
  const at = group.findIndex((each) => each.index === row.index);
  return h("div.toolbar",
    h("h1.grow", `${is_sample ? "Sample" : "Rollout"} ${row.index} `, flags(row)),
    stepper(to(group[at - 1]), to(group[at + 1])));
}

function whyNotTrained({ row, detail }, query) {
  if (row.dropped) return h("p.notice.bad", h("b", `Dropped: ${row.dropped}`), h("span.text", marked(detail, query)));
  return detail && notice(`Left out of the batch: ${detail}.`);
}

function facts({ row, rewards, turn_advantages, extra, output_tokens, policy_version, task }, query) {
  const fields = [...Object.entries(task), ...Object.entries(extra)]
    .map(([name, value]) => [h("dt", name), h("dd.text", marked(value, query))]);
  return h("section.card",
    h("div.stats",
      stat("reward", number(row.reward)),
      Object.entries(rewards).map(([name, value]) => stat(name, value == null ? "n/a" : number(value))),
      row.advantage != null && stat("advantage", signed(row.advantage)),
      turn_advantages.length > 1 && stat("by turn", turn_advantages.map((each) => signed(each)).join(", ")),
      output_tokens > 0 && stat("output tokens", number(output_tokens)),
      row.finish_reason && stat("finish reason", row.finish_reason),
      policy_version != null && stat("policy version", policy_version)),
    fields.length > 0 && h("dl", fields));
}

function message({ role, name, reasoning, content, calls }, query) {
  const toolCall = (call) => h("div.call",
    h("div.soft", "calls ", h("b", marked(call.name, query)), call.id && ` · ${call.id}`),
    h("div.text", marked(call.arguments, query)));
  return h("article.message", { "data-role": role },
    h("h2", role, name && h("span.soft", ` · ${name}`)),
    reasoning && h("div.text.reasoning", marked(reasoning, query)),
    content ? h("div.text", withEdges(content, query)) : !calls.length && h("div.soft", "(empty)"),
    calls.map(toolCall));
}

function conversation({ messages }, query) {
  return messages.length ? messages.map((each) => message(each, query)) : h("p.empty", "It has no messages.");
}

function tabs(showsTokens) {
  return h("nav.tabs",
    h("a", { href: link("rollout", { tab: null }), "aria-current": !showsTokens }, "Conversation"),
    h("a", { href: link("rollout", { tab: "tokens" }), "aria-current": showsTokens }, "Tokens"));
}

export function rolloutView() {
  const [side, body] = [h("aside.card.siblings"), h("div")];
  let drawn, tokens, foundIn;

  async function show(state, signal) {
    if (drawn !== link("rollout")) { // choosing a token changes nothing here
      const address = { run: state.run, step: state.step, eval: state.eval, rollout: state.rollout };
      const data = await ask("rollout", { ...address, q: state.q }, signal);
      foundIn = data.found_in;
      drawn = link("rollout");
      tokens = state.tab === "tokens" && tokensView(address);
      fill(side, siblings(data));
      fill(body,
        heading(data), notice(data.notice), whyNotTrained(data, state.q), facts(data, state.q),
        tabs(Boolean(tokens)), tokens ? tokens.element : conversation(data, state.q));
    }
    if (tokens) tokens.show(state, signal); // not awaited: a large batch is slow to read
  }

  function reveal(isFirstVisit) {
    const found = body.querySelectorAll(".message")[foundIn];
    if (isFirstVisit) ((found ?? body).querySelector("mark") ?? found)?.scrollIntoView({ block: "center" });
  }

  return { element: h("div.split", side, body), show, reveal };
}
