// A live change must never make someone press a button that they did not aim at.

import { say } from "./notice.js";

const REACTION_MS = 700;
const IGNORED = "The page changed just as you pressed, so nothing was done. Look, and press again.";

let pointer = null;
// When a control last came under the pointer, and when one last came to its place on the screen.
const cameUnderPointer = new WeakMap();
const cameToItsPlace = new WeakMap();

const controlUnderPointer = () =>
  pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("main :is(button, a)");

function placesOfAnswers() {
  const buttons = [...document.querySelectorAll(".call button")];
  return new Map(buttons.map((button) => [button, button.getBoundingClientRect().top]));
}

/** Make a change, and scroll so that the control under the pointer stays there. */
export function holdingStill(change) {
  const aimedAt = controlUnderPointer();
  const top = aimedAt?.getBoundingClientRect().top;
  const places = placesOfAnswers();
  change();
  if (aimedAt?.checkVisibility()) scrollBy(0, aimedAt.getBoundingClientRect().top - top);
  // Scrolling cannot help if the control has gone, or if another has come where there was none.
  const control = controlUnderPointer();
  if (control && control !== aimedAt) cameUnderPointer.set(control, Date.now());
  // Nothing shows where a finger aims, so any answer to a call that has moved may be under it.
  for (const [button, place] of placesOfAnswers()) {
    if (!(Math.abs(place - places.get(button)) < 2)) cameToItsPlace.set(button, Date.now());
  }
}

function ignoreIfSurprised(event) {
  const isByPointer = event.detail > 0;
  const arrivals = pointer ? cameUnderPointer : cameToItsPlace;
  if (isByPointer && Date.now() - arrivals.get(event.target.closest("button, a")) < REACTION_MS) {
    event.preventDefault();
    event.stopPropagation();
    say(IGNORED);
  }
}

function follow({ pointerType, clientX: x, clientY: y }) {
  pointer = pointerType === "touch" ? null : { x, y };
}

addEventListener("pointermove", follow);
addEventListener("pointerdown", follow);
addEventListener("click", ignoreIfSurprised, { capture: true });
