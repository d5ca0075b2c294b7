// Builds and updates elements. Strings become only text nodes or attribute values, so they can't inject HTML.

const SVG_TAGS = new Set(["svg", "path", "title"]);
const UNSEEN = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

/** Spells out the characters that would hide or reorder text. */
export function visible(text) {
  return String(text).replace(UNSEEN, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
}

/** `h("td.number", {title: "…"}, "text", [more])`. A child that is null or false is left out. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  if (parts[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(parts.shift())) element.setAttribute(name, value);
  }
  const children = parts.flat(Infinity).filter((child) => child != null && child !== false);
  element.append(...children.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

/** Makes `parent` show `content`. It changes only what differs, to keep focus, selection, scroll and open details. */
export function show(parent, ...content) {
  patchChildren(parent, h("div", content));
}

const keyOf = (node) => node.dataset?.key;

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const node of [...parent.childNodes].filter(keyOf)) {
    if (keys.has(keyOf(node))) keyed.set(keyOf(node), node);
    else node.remove();
  }
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : here && !keyOf(here) ? here : null;
    const node = old?.nodeName === fresh.nodeName ? patch(old, fresh) : fresh;
    if (node !== here) parent.insertBefore(node, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
  return node;
}
