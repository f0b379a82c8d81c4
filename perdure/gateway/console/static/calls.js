// A call that has been answered says so where it stands, at the size that it had.

import { localise } from "./times.js";

async function settle(card) {
  if (card.classList.contains("settled")) return;
  const response = await fetch(card.dataset.outcome).catch(() => null);
  if (response?.status !== 200) return; // it still waits, or the next update will ask again
  const outcome = card.querySelector(".outcome");
  outcome.innerHTML = await response.text();
  const hadFocus = card.contains(document.activeElement); // it may have moved on during the wait
  localise(outcome);
  card.classList.add("settled");
  // What was typed stays, and can still be copied.
  for (const field of card.querySelectorAll("input, textarea")) field.readOnly = true;
  for (const control of card.querySelectorAll("button, select")) control.disabled = true;
  if (hadFocus && !document.activeElement.readOnly) outcome.focus({ preventScroll: true });
}

document.addEventListener("absent", (event) => {
  const card = event.target;
  if (!card.dataset?.outcome) return;
  const isInUse = card.querySelector("[aria-expanded=true]") && !card.hasAttribute("data-answered");
  if (!(isInUse || card.parentElement.hasAttribute("data-append-only"))) return;
  event.preventDefault();
  settle(card);
});

// An answer that is on its way may turn out to be the one that took the call off the page.
document.addEventListener("submit", ({ target }) => {
  target.closest("[data-outcome]")?.setAttribute("data-answered", "");
});

document.addEventListener("refused", ({ target }) => {
  target.closest("[data-outcome]")?.removeAttribute("data-answered");
});
