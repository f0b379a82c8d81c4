// The composer and its draft, editing a message, and following a reply down the page.

import { say, submit } from "./forms.js";

const composer = document.getElementById("composer");
const { text: textBox, session, agent } = composer.elements;
const picker = document.getElementById("file-picker");
const fileList = document.getElementById("files");
const storageKey = `perdure-draft:${composer.dataset.draft}`;

// A draft has an idempotency key, which changes with it. So sending one again doubles nothing.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
let draft = JSON.parse(localStorage.getItem(storageKey)) ?? { text: "", files: [], key: newKey() };

function change(changes) {
  draft = { text: draft.text, files: draft.files, key: newKey(), ...changes };
  try {
    localStorage.setItem(storageKey, JSON.stringify(draft));
  } catch {
    localStorage.setItem(storageKey, JSON.stringify({ text: draft.text, files: [], key: newKey() }));
    if (changes.files) say("The files are too large to keep in the draft. Send them before you leave.");
  }
  if (!(draft.text || draft.files.length)) localStorage.removeItem(storageKey);
  showDraft();
}

function showDraft() {
  if (textBox.value !== draft.text) textBox.value = draft.text;
  fileList.replaceChildren(...draft.files.map(removeButton));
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

function send(onBusy) {
  if (!(draft.text.trim() || draft.files.length)) return;
  const { text, files, key } = draft;
  const to = draft.sentTo ?? { session: session.value, agent: agent.value, on_busy: onBusy };
  change({ key, sentTo: to });
  submit(composer, { text, files, key, ...to });
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  send(event.submitter?.value || "steer");
});
composer.addEventListener("done", ({ detail: sent }) => {
  // Its writer may have gone on typing while it was on its way.
  const rest = draft.text.startsWith(sent.text) ? draft.text.slice(sent.text.length) : draft.text;
  change({ text: rest, files: draft.files.filter((file) => !sent.files.includes(file)) });
  scrollToEnd();
});
composer.addEventListener("refused", () => change({ key: draft.key }));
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

showDraft();
scrollToEnd();
if (draft.sentTo) send(); // the page was left before the server had answered
