// Building elements. A string only ever becomes a text node, so nothing that a model wrote is read as markup.

function build(element, classes, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.classList.add(...classes);
  return fill(element, children);
}

const maker = (create) => (selector, ...rest) => {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return build(create(tag), classes, attributes, rest);
};

/** h("a.button", {href}, "text", children...). The attributes are optional. */
export const h = maker((tag) => document.createElement(tag));
export const svg = maker((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

/** Replace an element's children. null, false and "" are left out. */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** A message of ours, in which `backticks` mark the names of settings. */
export function notice(text, tone) {
  const parts = text && text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));
  return parts && h("p.notice", { class: tone }, parts);
}

export const stat = (label, value) => h("div.stat", h("b", value), h("span", label));
export const button = (label, href, rel) => h("a.button", { href, rel, "aria-disabled": !href }, label);

/** The arrow keys work the page's last pair of these buttons. */
export function stepper(previous, next, between) {
  return h("div.stepper", button("←", previous, "prev"), between, button("→", next, "next"));
}

export function searchInput(label, oninput) {
  return h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
}

/** Enter submits the text, and clearing the box submits null. */
export function searchForm(label, submit) {
  const input = searchInput(label, () => input.value || submit(null));
  function onsubmit(event) {
    event.preventDefault();
    submit(input.value || null);
  }
  return [h("form.search", { onsubmit }, input), input];
}

export function select(label, options, chosen, change) {
  const option = ([value, text]) => h("option", { value, selected: value === (chosen ?? "") }, text);
  const onchange = (event) => change(event.target.value || null);
  return h("select", { id: label, "aria-label": label, onchange }, Object.entries(options).map(option));
}
