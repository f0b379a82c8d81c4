// Changing the page to match a newer rendering, without losing what its reader has done to it.
//
// Elements are paired by id, or else by position. These attributes ask for more care:
//   data-keep         Its content belongs to the reader, so it is left alone.
//   data-current      It follows the server, though it is a child of an element that is kept.
//   data-past         It stands for something that has gone. Should that return, it is replaced.
//   data-append-only  Its children stay where they are, and new ones go to the end.

const SET_IN_THE_BROWSER = new Set(["open", "aria-busy"]);

// A form's `id` property would give its field of that name.
const idOf = (node) => node?.getAttribute?.("id");

export function morph(current, next) {
  if (current.isEqualNode(next)) return;
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = next.nodeValue;
  } else if (current.hasAttribute("data-past")) {
    current.replaceWith(next);
  } else if (current.hasAttribute("data-append-only")) {
    append(current, next);
  } else if (current.hasAttribute("data-keep")) {
    const had = childrenById(current);
    for (const part of next.querySelectorAll(":scope > [data-current]")) morph(had.get(idOf(part)), part);
  } else {
    morphAttributes(current, next);
    morphChildren(current, next);
  }
}

function morphAttributes(current, next) {
  for (const name of current.getAttributeNames()) {
    if (!next.hasAttribute(name) && !SET_IN_THE_BROWSER.has(name)) current.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
}

function morphChildren(current, next) {
  const [had, wanted] = [childrenById(current), childrenById(next)];
  let at = current.firstChild;
  const passOver = (isUnwanted) => {
    while (at && isUnwanted(at)) {
      const node = at;
      at = at.nextSibling;
      if (announceAbsence(node)) node.remove();
    }
  };
  for (const node of Array.from(next.childNodes)) {
    const known = had.get(idOf(node));
    // Moving an element would take the focus from it, so what stands in its way goes instead.
    passOver((one) => (known || idOf(one)) && !wanted.has(idOf(one)));
    const isAlike = !idOf(node) && !idOf(at) && at?.nodeName === node.nodeName;
    const match = known ?? (isAlike ? at : null);
    if (match && match === at) at = at.nextSibling;
    else current.insertBefore(match ?? node, at);
    if (match) morph(match, node);
  }
  passOver(() => true);
}

function append(current, next) {
  const [had, wanted] = [childrenById(current), childrenById(next)];
  for (const [id, child] of wanted) {
    if (had.has(id)) morph(had.get(id), child);
    else current.append(child);
  }
  for (const [id, child] of had) if (!wanted.has(id)) announceAbsence(child);
}

function childrenById(parent) {
  return new Map([...parent.children].filter(idOf).map((child) => [idOf(child), child]));
}

/** Says whether the node may go. A listener keeps it by cancelling the event. */
function announceAbsence(node) {
  return node.dispatchEvent(new Event("absent", { bubbles: true, cancelable: true }));
}
