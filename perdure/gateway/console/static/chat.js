// The composer, editing a message, and following a reply down the page.

import { Draft, newKey } from "./draft.js";
import { submit } from "./forms.js";
import { say } from "./notice.js";

const composer = document.getElementById("composer");
const textBox = composer.elements.text;
const picker = document.getElementById("file-picker");
const draft = new Draft(document.body.dataset.writer, composer.elements.session.value);
let isSending = false;
let sent;

function change(changes) {
  draft.write(changes);
  showDraft();
}

function showDraft() {
  if (textBox.value !== draft.text) textBox.value = draft.text;
  document.getElementById("files").replaceChildren(...draft.files.map(removeButton));
  document.getElementById("outbox").replaceChildren(...draft.outbox.map(outboxLine));
}

function outboxLine({ text, files }) {
  const textContent = `${isSending ? "Sending" : "Press Send to try again"}: ${text || files[0].name}`;
  return Object.assign(document.createElement("li"), { className: "one-line", textContent });
}

function removeButton(file) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "chip" });
  button.textContent = `${file.name} ✕`;
  button.ariaLabel = `Remove ${file.name}`;
  button.addEventListener("click", () => change({ files: draft.files.filter((one) => one !== file) }));
  return button;
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const head = { name: file.name, media_type: file.type || "application/octet-stream" };
    reader.addEventListener("load", () => resolve({ ...head, data: reader.result.split(",")[1] ?? "" }));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read.`)));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  const size = files.reduce((sum, file) => sum + file.size, 0);
  const most = Number(composer.dataset.mostBytes);
  if (size > most) return say(`That is too much to attach. The limit is ${Math.floor(most / 1e6)} MB.`);
  const added = await Promise.all(files.map(read)).catch(({ message }) => say(message));
  if (added) change({ files: [...draft.files, ...added] });
}

/** One message at a time, so that they arrive in the order in which they were written. */
async function sendOutbox() {
  isSending = true;
  while (draft.outbox.length) {
    showDraft();
    const { ok, go, status } = await submit(composer, { ...draft.outbox[0], session: draft.session });
    if (!ok) {
      draft.takeBack({ mayHaveArrived: !(status < 500) });
      break;
    }
    draft.delivered(go ? new URL(go, location.href).searchParams.get("session") : draft.session);
    if (go) return; // the new conversation's own page sends the rest
    scrollToEnd();
  }
  isSending = false;
  showDraft();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const how = { agent: composer.elements.agent.value, on_busy: event.submitter?.value || "steer" };
  if (!draft.isBlank) draft.post(how);
  if (isSending) showDraft();
  else sent = sendOutbox();
});

/** A message that arrived after the stop would start a new reply, so none is left on its way. */
async function stop(form) {
  draft.restore(draft.recall({ onItsWay: isSending ? 1 : 0 }));
  showDraft();
  form.ariaBusy = "true";
  await sent;
  const shown = [...document.querySelectorAll(".said.unread > p")].map((one) => ({ text: one.textContent, files: [] }));
  const { ok, status, unread } = await submit(form, Object.fromEntries(new FormData(form)));
  // If the answer is lost, the messages may be withdrawn all the same, and only this page has them.
  draft.restore(ok ? unread : status < 500 ? [] : shown);
  showDraft();
  if (unread?.length) say("Stopped. What the agent had not read yet is back in the message box.");
}

document.getElementById("stop-form")?.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!event.target.ariaBusy) stop(event.target);
});
textBox.addEventListener("input", () => change({ text: textBox.value }));
textBox.addEventListener("keydown", (event) => {
  const hasKeyboard = matchMedia("(hover: hover)").matches;
  if (event.key === "Enter" && hasKeyboard && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    composer.requestSubmit();
  }
});
textBox.addEventListener("paste", ({ clipboardData: { files } }) => files.length && attach([...files]));
picker.addEventListener("change", () => attach([...picker.files]).then(() => (picker.value = "")));

document.addEventListener("click", ({ target }) => {
  const { edit, text } = target.closest("[data-edit]")?.dataset ?? {};
  if (!edit) return;
  const fields = document.querySelector("#edit-message form").elements;
  [fields.message.value, fields.text.value, fields.key.value] = [edit, text, newKey()];
});

// The page follows a growing reply, unless its reader has scrolled up.
const page = document.documentElement;
const scrollToEnd = () => scrollTo(0, page.scrollHeight);
let wasAtEnd;
document.addEventListener("updating", () => (wasAtEnd = page.scrollHeight - scrollY - innerHeight < 60));
document.addEventListener("updated", () => wasAtEnd && scrollToEnd());

const choice = document.getElementById("agent");
choice?.addEventListener("change", () => change({ agent: choice.value }));
for (const option of choice?.options ?? []) if (option.value === draft.agent) option.selected = true;

// The box can be typed in before this module has arrived.
if (textBox.value && textBox.value !== draft.text) {
  draft.write({ text: [draft.text, textBox.value].filter(Boolean).join("\n\n") });
}

sent = sendOutbox(); // the page may have been left before the server had answered
scrollToEnd();
