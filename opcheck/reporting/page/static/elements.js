// Building elements. Text only ever enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);

const button = (text, click, attributes = {}) =>
  html("button", { type: "button", click, ...attributes }, text);

const badge = (mark) => html("span", { class: `badge ${mark}` }, mark);

const noHit = (text) => (text.trim() ? `No node has “${text.trim()}”.` : "No node is of this kind.");

function reveal(element) {
  if (element.tagName === "DETAILS") element.open = true;
  element.scrollIntoView({ block: "start" });
  const target = element.querySelector(":scope > summary") ?? element;
  if (target.tabIndex < 0) target.tabIndex = -1;
  target.focus({ preventScroll: true });
}
