// Builds and updates elements. Data only ever becomes text or an attribute, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, so that a selection stays and a screen reader does not repeat it. */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Shows a note if it has any text. */
export function note(node, text) {
  write(node, text);
  node.hidden = !text;
}

/** Unlike `disabled`, this lets a button keep the focus. Its handler must check for itself. */
export function enable(button, enabled) {
  button.setAttribute("aria-disabled", !enabled);
}

const views = new WeakMap();

/**
 * Gives `parent` one child for each item. `make(item)` returns `{node, update}`, and a child lives
 * as long as its key does, so the focus survives a refresh.
 */
export function list(parent, items, key, make) {
  const former = views.get(parent) ?? new Map();
  const wanted = new Map(items.map((item) => [key(item), item]));
  const current = new Map();
  for (const [name, view] of former) if (!wanted.has(name)) view.node.remove();
  let next = parent.firstChild;
  for (const [name, item] of wanted) {
    const view = former.get(name) ?? make(item);
    current.set(name, view);
    if (view.node === next) next = next.nextSibling;
    else parent.insertBefore(view.node, next);
    view.update?.(item);
  }
  views.set(parent, current);
}

/** Gives a list these options, and keeps its choice if it can. It is hidden if there is no choice to make. */
export function offer(select, names, label) {
  list(select, names, String, (name) => ({ node: element("option", { value: name }) }));
  for (const option of select.options) write(option, label(option.value));
  select.hidden = names.length < 2;
}

const HUES = 8;

/** A worker has one colour everywhere. Workers that are numbered in a row get different ones. */
export function hue(worker) {
  const number = /\d{1,9}$/.exec(worker)?.[0];
  return Number(number ?? [...worker].reduce((sum, each) => sum + each.codePointAt(0), 0)) % HUES;
}

export const tag = (worker) => element("span", { class: "tag", "data-hue": hue(worker) }, worker);
