// Drives the stock clients for the Python tests. Each line on stdin is a command for one window,
// `{window, method, args}`, and gets a line on stdout, `{value}` or `{error}`. A command only
// begins a request, as a click does. The tests then look at the window until it has settled.
import { createInterface } from "node:readline";

import { AgUiWindow } from "./ag_ui.js";
import { AiSdkWindow } from "./ai_sdk.js";

const CLIENTS = {
  "ag-ui": [AgUiWindow, "@ag-ui/client"],
  "ag-ui-0": [AgUiWindow, "ag-ui-client-0"],
  "ai-sdk": [AiSdkWindow, "ai"],
  "ai-sdk-6": [AiSdkWindow, "ai-6"],
};
const windows = new Map();

async function perform({ window, method, args }) {
  if (method !== "open") return windows.get(window)[method](...args);
  const [client, options] = args;
  const [Window, library] = CLIENTS[client];
  windows.set(window, new Window(await import(library), options));
}

// A client warns of whatever it has had to drop or to repair. Stdout is kept for the answers.
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.log = console.error;

for await (const line of createInterface({ input: process.stdin })) {
  const command = JSON.parse(line);
  const outcome = await perform(command).then(
    (value) => ({ value }),
    (error) => ({ error: error.stack }),
  );
  process.stdout.write(`${JSON.stringify({ ...outcome, warnings: warnings.splice(0) })}\n`);
}
process.exit();
