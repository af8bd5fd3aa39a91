// One rollout beside the rest of its group: its rewards, its row, and its conversation or its tokens.

import { button, fill, h, notice, stat } from "./dom.js";
import { ask, link } from "./state.js";
import { count, flags, marked, number, signed, withEdges } from "./text.js";
import { tokensView } from "./tokens.js";

function sibling(row, current) {
  return h("li", h("a", { href: link("rollout", { rollout: row.index }), "aria-current": row.index === current },
    h("div.entry",
      h("span", h("b", number(row.reward)), " ", flags(row)),
      row.advantage != null && h("span", { class: row.advantage > 0 ? "up" : row.advantage < 0 ? "down" : "soft" }, signed(row.advantage))),
    h("div.text", marked(row.reply) || "(no reply)")));
}

function message({ role, name, reasoning, content, calls }, query) {
  return h("article.message", { "data-role": role },
    h("h2", role, name && h("span.soft", ` · ${name}`)),
    reasoning && h("div.text.reasoning", marked(reasoning, query)),
    content ? h("div.text", withEdges(content, query)) : !calls.length && h("div.soft", "(empty)"),
    calls.map((call) => h("div.call", h("div.soft", "calls ", h("b", marked(call.name, query)), call.id && ` · ${call.id}`), h("div.text", marked(call.arguments, query)))));
}

function facts(data, query) {
  const { row } = data;
  const fields = Object.entries(data.task).map(([name, value]) => [h("dt", name), h("dd.text", marked(value, query))]);
  return [
    notice(data.notice),
    row.dropped && h("p.notice.bad", h("b", `Dropped: ${row.dropped}`), h("span.text", marked(data.detail))),
    !row.dropped && data.detail && notice(`Left out of the batch: ${data.detail}.`),
    h("section.card",
      h("div.stats",
        stat("reward", number(row.reward)),
        Object.entries(data.rewards).map(([name, value]) => stat(name, value == null ? "n/a" : number(value))),
        row.advantage != null && stat("advantage", signed(row.advantage)),
        data.output_tokens > 0 && stat("output tokens", number(data.output_tokens)),
        row.finish_reason && stat("finish reason", row.finish_reason),
        data.policy_version != null && stat("policy version", data.policy_version)),
      fields.length > 0 && h("dl", fields)),
  ];
}

export function rolloutView() {
  const side = h("aside.card.siblings"), top = h("div"), tabs = h("nav.tabs"), body = h("div");
  let drawn, tokens;

  async function show(state, signal) {
    const address = { run: state.run, step: state.step, eval: state.eval, rollout: state.rollout };
    if (drawn !== link("rollout")) {
      const data = await ask("rollout", address, signal);
      const at = data.group.findIndex((row) => row.index === data.row.index);
      const to = (row) => row && link("rollout", { rollout: row.index });
      const tab = (label, name) => h("a", { href: link("rollout", { tab: name }), "aria-current": (state.tab ?? null) === name }, label);
      fill(side,
        h("h2", `${data.source} · group ${data.number}`),
        h("div.entry.soft", h("span", `${count(data.group.length, "rollout")}, by reward`), data.group.some((row) => row.advantage != null) && h("span", "advantage")),
        h("ul.rows", data.group.map((row) => sibling(row, data.row.index))));
      fill(top,
        h("div.toolbar", h("h1.grow", `${data.is_sample ? "Sample" : "Rollout"} ${data.row.index} `, flags(data.row)), button("←", to(data.group[at - 1]), "prev"), button("→", to(data.group[at + 1]), "next")),
        facts(data, state.q));
      fill(tabs, tab("Conversation", null), tab("Tokens", "tokens"));
      tokens = state.tab === "tokens" && tokensView(address);
      fill(body, tokens ? tokens.element : data.messages.map((each) => message(each, state.q)));
      drawn = link("rollout");
    }
    if (tokens) tokens.show(state, signal); // not awaited: a large batch is slow to read, and the rest can be shown meanwhile
  }

  return { element: h("div.split", side, h("div", top, tabs, body)), show };
}
