// What a chat window is in either protocol: it makes requests, and has a tool of its own.
export class Window {
  bodies = [];
  toolRuns = 0;
  error = null;
  #requests = 0;

  constructor({ url, token, session }) {
    Object.assign(this, { url, session, headers: { Authorization: `Bearer ${token}` } });
  }

  get isBusy() {
    return this.#requests > 0;
  }

  fetch = (url, init) => {
    if (init.body) this.bodies.push(JSON.parse(init.body));
    return fetch(url, init);
  };

  begin(work) {
    this.error = null;
    this.#requests += 1;
    work()
      .catch((error) => (this.error = error.message))
      .finally(() => (this.#requests -= 1));
  }

  locate() {
    this.toolRuns += 1;
    return { city: "Paris" };
  }

  lastBody() {
    return this.bodies.at(-1);
  }
}
