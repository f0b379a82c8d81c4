// What has been written in one conversation but has not reached the server, kept across reloads.
//
// That is the `text` and `files` in the composer, and an `outbox` of the messages on their way.
// Each has an idempotency key, which changes with its content. So sending one again doubles nothing.

import { say } from "./notice.js";

export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const textOf = (messages) => messages.map(({ text }) => text).filter(Boolean).join("\n\n");

export class Draft {
  #writer;

  /** A conversation that has not begun has the session `""`. */
  constructor(writer, session) {
    this.#writer = writer;
    const blank = { text: "", files: [], key: newKey(), outbox: [] };
    Object.assign(this, blank, JSON.parse(localStorage.getItem(this.#name(session))), { session });
  }

  get isBlank() {
    return !(this.text.trim() || this.files.length);
  }

  /** Change what is in the composer. */
  write(changes) {
    Object.assign(this, { key: newKey() }, changes);
    if (!this.#save() && changes.files?.length) {
      say("The files are too large to keep in the draft. Send them before you leave.");
    }
  }

  /** Move what is in the composer to the end of the outbox. */
  post(how) {
    this.outbox.push({ text: this.text, files: this.files, key: this.key, ...how });
    this.write({ text: "", files: [] });
  }

  /** The outbox's first message has arrived. If it began a session, all the rest belongs there. */
  delivered(session) {
    localStorage.removeItem(this.#name(this.session));
    this.session = session;
    this.outbox.shift();
    this.#save();
  }

  /** Move the outbox back to the composer, unless that could send a message twice. */
  takeBack({ mayHaveArrived }) {
    if (this.outbox.length === 1 && this.isBlank) {
      const { text, files, key } = this.outbox.pop();
      this.write({ text, files, key });
    } else if (!mayHaveArrived) {
      this.restore(this.recall({ onItsWay: 0 }));
    }
  }

  /** Empty the outbox of all but the `onItsWay` first messages, and return what it held. */
  recall({ onItsWay }) {
    return this.outbox.splice(onItsWay);
  }

  /** Put messages that nobody will read back in the composer, before what is there. */
  restore(messages) {
    const all = [...messages, this];
    this.write({ text: textOf(all), files: all.flatMap(({ files }) => files) });
  }

  #name(session) {
    return `perdure-draft:${this.#writer}:${session}`;
  }

  /** Says whether there was room for the files as well. */
  #save() {
    const name = this.#name(this.session);
    try {
      if (this.isBlank && !this.outbox.length) localStorage.removeItem(name);
      else localStorage.setItem(name, JSON.stringify(this));
      return true;
    } catch {
      localStorage.setItem(name, JSON.stringify({ text: textOf([...this.outbox, this]) }));
      return false;
    }
  }
}
