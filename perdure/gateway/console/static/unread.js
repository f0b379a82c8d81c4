// A message that comes while a call waits may change its answer, so it raises the call's version.
//
// The card shows the message at once. But being on the page is no proof of being seen, so the card's
// forms keep the older version, with which the server refuses an approval, until the person says
// that they have read the message.

const messagesOn = (card) => [...card.querySelectorAll("[data-message]")].map((one) => one.dataset.message);

function takeAsRead(card) {
  const { version } = card.querySelector("[data-version]").dataset;
  for (const field of card.querySelectorAll("[name=version]")) field.value = version;
  card.dataset.read = messagesOn(card).join(" ");
  card.querySelector(".new-message").hidden = true;
}

function askToRead(card) {
  const notice = card.querySelector(".new-message");
  const messages = messagesOn(card).join(" ");
  if (!notice.hidden && notice.dataset.messages === messages) return;
  // A press that was meant for the last message must not count for this one, so its button is new.
  const button = notice.querySelector("button");
  button.replaceWith(button.cloneNode(true));
  notice.dataset.messages = messages;
  notice.hidden = false;
}

document.addEventListener("updated", () => {
  for (const card of document.querySelectorAll("[data-read]:not(.settled)")) {
    const read = card.dataset.read.split(" ");
    if (messagesOn(card).every((id) => read.includes(id))) takeAsRead(card);
    else askToRead(card);
  }
});

document.addEventListener("click", ({ target }) => {
  const card = target.closest(".new-message button")?.closest("[data-read]");
  if (!card) return;
  takeAsRead(card);
  for (const error of card.querySelectorAll(".form-error")) error.replaceChildren();
  card.querySelector(".buttons").focus({ preventScroll: true });
});
