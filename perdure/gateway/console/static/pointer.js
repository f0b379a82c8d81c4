// A live change must never make someone press a button that they did not aim at.

const REACTION_MS = 700;

let pointer = null;
let surprise = null;

const controlUnderPointer = () =>
  pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("main :is(button, a)");

/** Make a change, and scroll so that the control under the pointer stays there. */
export function holdingStill(change) {
  const aimedAt = controlUnderPointer();
  const top = aimedAt?.getBoundingClientRect().top;
  change();
  if (aimedAt?.checkVisibility()) scrollBy(0, aimedAt.getBoundingClientRect().top - top);
  // Scrolling cannot help if the control has gone, or if another has come where there was none.
  const control = controlUnderPointer();
  if (control && control !== aimedAt) surprise = { control, until: Date.now() + REACTION_MS };
}

function ignoreIfSurprised(event) {
  const isByPointer = event.detail > 0;
  if (isByPointer && surprise?.control.contains(event.target) && Date.now() < surprise.until) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("pointermove", ({ clientX: x, clientY: y }) => (pointer = { x, y }));
addEventListener("click", ignoreIfSurprised, { capture: true });
