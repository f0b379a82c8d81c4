"""The UI message stream of the Vercel AI SDK, which `useChat` and assistant-ui speak."""
