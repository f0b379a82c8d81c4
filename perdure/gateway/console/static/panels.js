// A button with `data-opens` shows a dialog, or one of the panels beside it.

function toggle(button, panel) {
  const opens = panel.hidden;
  for (const other of button.parentElement.querySelectorAll("[data-opens]")) {
    const isOpen = opens && other === button;
    other.setAttribute("aria-expanded", isOpen);
    document.getElementById(other.dataset.opens).hidden = !isOpen;
  }
  // Someone who is editing must not approve the call as it was, by a slip.
  for (const direct of button.parentElement.querySelectorAll("[form]")) direct.disabled = opens;
  if (!opens) return;
  // Focus alone would leave the panel's button below the screen, or behind the chat's composer.
  panel.scrollIntoView({ block: "nearest" });
  panel.querySelector("textarea, select, input:not([type=hidden]), button")?.focus();
}

document.addEventListener("click", ({ target }) => {
  target.closest("[data-closes]")?.closest("dialog").close();
  const button = target.closest("[data-opens]");
  const opened = button && document.getElementById(button.dataset.opens);
  if (opened instanceof HTMLDialogElement) opened.showModal();
  else if (opened) toggle(button, opened);
});

// A panel may open right under the pointer or the focus. The rest of a double click, or a key that
// is still held down, must not go on to give its answer.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".panel button")) event.preventDefault();
});
document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && event.target.closest(".panel")) event.preventDefault();
});

document.addEventListener("keydown", ({ key, target }) => {
  const panel = key === "Escape" && target.closest(".panel");
  if (!panel || panel.closest(".settled")) return;
  const button = document.querySelector(`[data-opens="${panel.id}"]`);
  toggle(button, panel);
  button.focus();
});
