"""The agent that a scenario describes, built from the public API. See scenarios/FORMAT.md."""

import asyncio
import json
import time

from perdure import Agent, DataBlock, Middleware, PermissionDecision, Tool, Usage
from perdure.models import CallChunk, Model, ModelError, TextChunk, ThinkingChunk


def text_in(item, key="text"):
    return item[key] * item.get("repeat", 1)


class Cast:
    """An agent, and all that its parts observe."""

    def __init__(self, scenario, execution):
        self.runs, self.requests, self.summary_requests = [], [], []
        self.offloads, self.trace = [], []
        self.hanging = 0
        self.summaries = list(scenario.get("summaries", []))
        config = dict(scenario["agent"])
        model_options = {
            key: config.pop(key) for key in ("stream", "context_size") if key in config
        }
        config["offloader"] = Offloader(self) if config.get("offloader") else None
        config["middleware"] = [Tracer(name, self.trace) for name in config.get("middleware", [])]
        if "fallback_model" in scenario:
            config["fallback_model"] = Script(
                self, "fallback", scenario["fallback_model"], **model_options
            )
        self.agent = Agent(
            "scenario",
            model=Script(self, "primary", scenario["model"], **model_options),
            tools=[ScriptedTool(self, spec) for spec in scenario["tools"]],
            execution=execution,
            **{"system_prompt": "Be brief.", "max_retries": 0, "retry_delay": 0.01} | config,
        )

    async def hang(self):
        self.hanging += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.hanging -= 1


class Script(Model):
    def __init__(self, cast, name, turns, stream=True, context_size=128_000):
        self.cast, self.name, self.turns = cast, name, list(turns)
        self.stream, self.context_size = stream, context_size

    async def generate(self, request):
        if request.is_summary:
            self.cast.summary_requests.append(request)
            marker, [tool] = self.cast.summaries.pop(0), request.tools
            fields = dict.fromkeys(tool.input_schema["properties"], f" {marker} ")
            yield CallChunk(name=tool.name, input=json.dumps(fields))
            return
        self.cast.requests.append(request)
        chunks = self.play(self.turns.pop(0))
        if self.stream:
            async for chunk in chunks:
                yield chunk
        else:
            for chunk in [chunk async for chunk in chunks]:
                yield chunk

    async def play(self, turn):
        for item in turn:
            match item:
                case {"text": _}:
                    yield TextChunk(text_in(item))
                case {"thinking": _}:
                    yield ThinkingChunk(text_in(item, "thinking"))
                case {"call": id, "name": name, "input": input}:
                    raw = input if isinstance(input, str) else json.dumps(input)
                    yield CallChunk(id=id, name=name, input=raw)
                case {"usage": [tokens_in, tokens_out]}:
                    yield Usage(input_tokens=tokens_in, output_tokens=tokens_out)
                case {"error": message}:
                    raise ModelError(message, retryable=True)
                case {"hang": _}:
                    await self.cast.hang()
                case _:
                    raise AssertionError(f"unknown model chunk {item}")


class ScriptedTool(Tool):
    def __init__(self, cast, spec):
        answer = spec["permission"]
        permission = PermissionDecision(
            answer.removeprefix("safety_"),
            f"{spec['name']} says {answer}",
            bypass_immune=answer == "safety_ask",
        )
        flags = {key: spec.get(key, False) for key in ("concurrency_safe", "read_only", "external")}
        super().__init__(spec["name"], spec["name"], spec["schema"], permission=permission, **flags)
        self.cast, self.script = cast, spec.get("do", [])

    def match_rule(self, rule, input, context):
        return str(input.get("x", "")).startswith(rule.rule_content)

    async def run(self, ctx, input):
        run = {"tool": self.name, "input": input, "start": time.monotonic(), "end": None}
        self.cast.runs.append(run)
        for item in self.script:
            match item:
                case {"text": _}:
                    yield text_in(item)
                case {"data": data, "media_type": media_type}:
                    yield DataBlock(source={"data": data, "media_type": media_type})
                case {"sleep": seconds}:
                    await asyncio.sleep(seconds)
                case {"raise": message}:
                    run["end"] = time.monotonic()
                    raise RuntimeError(message)
                case {"hang": _}:
                    await self.cast.hang()
                case _:
                    raise AssertionError(f"unknown tool step {item}")
        run["end"] = time.monotonic()


class Offloader:
    def __init__(self, cast):
        self.offloads = cast.offloads

    async def offload_context(self, ctx, messages):
        self.offloads.append({"context": messages})
        return f"offload-{len(self.offloads)}"

    async def offload_tool_result(self, ctx, remainder):
        self.offloads.append({"result": remainder.id, "chars": len(remainder.text)})
        return f"offload-{len(self.offloads)}"


class Tracer(Middleware):
    def __init__(self, name, trace):
        self.name, self.trace = name, trace

    async def on_reply_start(self, ctx):
        self.trace.append(f"{self.name} enter on_reply")

    async def on_reply_end(self, ctx, result):
        self.trace.append(f"{self.name} exit on_reply")

    async def on_system_prompt(self, ctx, prompt):
        return f"{prompt} [{self.name}]"

    def on_model_call(self, ctx, request, next):
        return self.traced("on_model_call", request, next)

    def on_acting(self, ctx, request, next):
        return self.traced("on_acting", request, next)

    async def traced(self, hook, request, next):
        self.trace.append(f"{self.name} enter {hook}")
        try:
            async for chunk in next(request):
                yield chunk
        finally:
            self.trace.append(f"{self.name} exit {hook}")
