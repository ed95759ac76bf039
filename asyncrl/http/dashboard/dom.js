// Building the page. Text from a run only ever becomes a text node or an attribute's value, never markup.

const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit"];

/** An element, as in el("td.number", {title: "why"}, "text"). A child or an attribute that is false or null is left out. */
export function el(name, ...content) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) node[key] = value;
    else if (isPresent(value)) node.setAttribute(key, value === true ? "" : value);
  }
  node.classList.add(...classes);
  node.append(...content.flat(Infinity).filter(isPresent));
  return node;
}

export function table(headings, rows) {
  const head = el("tr", headings.map((heading) => heading instanceof Node ? heading : el("th", heading)));
  return el("div.scroll", el("table", el("thead", head), el("tbody", rows)));
}

export function card(title, ...content) {
  return el("section", {"data-key": title}, el("h2", title), content);
}

/** Show `content` in `parent`, changing only what differs: a refresh keeps focus, typed text and open reports. */
export function render(parent, ...content) {
  const wanted = [...el("div", content).childNodes];
  const keyed = new Map([...parent.children].map((child) => [keyOf(child), child]));
  wanted.forEach((fresh, place) => {
    const here = parent.childNodes[place] ?? null;
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : here;
    keyed.delete(keyOf(fresh));
    const fits = old?.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh);
    if (fits) update(old, fresh);
    if (!fits || old !== here) parent.insertBefore(fits ? old : fresh, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const {name, value} of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  if (old.type === "checkbox") old.checked = fresh.checked;
  const {value} = fresh;  // before its options are taken from it
  render(old, [...fresh.childNodes]);
  if (old.nodeName === "SELECT" && old.value !== value) old.value = value;
}

const keyOf = (node) => node.dataset?.key;
const isPresent = (value) => value !== null && value !== undefined && value !== false && value !== "";
