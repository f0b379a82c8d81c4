"""Logs and traces of `perdure worker`, and the secrets that must reach nothing."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from sqlalchemy import select

from perdure import ReplyFailed
from perdure.store import schema
from tests.models.servers import KEY, Answer, Call, FakeProvider, HttpError
from tests.support.forking import Forked
from tests.support.postgres import PASSWORD

APP = "tests.support.observed_app"


@contextmanager
def worker(env, log):
    with log.open("ab") as output:
        arguments = ["-m", "perdure", "worker", APP]
        process = Forked(arguments, env=os.environ | env, stdout=output, stderr=output)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def collector():
    """An OTLP endpoint's address, and the spans that it has received."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, spans
        server.shutdown()


async def test_a_reply_is_one_trace_across_workers_and_its_logs_carry_its_ids(world, tmp_path):
    script = [Answer(calls=[Call("clerk", {"task": "Pay."})]), Answer(calls=[Call("pay")])]
    log = tmp_path / "log"
    with FakeProvider(*script, "Paid.", "Done.") as provider, collector() as (otel, spans):
        env = world.env | provider.env | otel
        async with world.connect() as client:
            with worker(env, log):
                reply = await client.start("boss", "go", session=world.session)
                [waiting] = (await reply.wait()).pending
            with worker(env, log):
                await reply.confirm(waiting.id)
                await reply.result()

    spans.sort(key=lambda span: span.start_time_unix_nano)
    names = {span.span_id: span.name for span in spans}
    assert len({span.trace_id for span in spans}) == 1
    assert [(span.name, names.get(span.parent_span_id)) for span in spans] == [
        ("invoke_agent boss", None),
        ("chat large", "invoke_agent boss"),
        ("invoke_agent clerk", "invoke_agent boss"),
        ("chat small", "invoke_agent clerk"),
        ("execute_tool pay", "invoke_agent clerk"),
        ("chat small", "invoke_agent clerk"),
        ("chat large", "invoke_agent boss"),
    ]
    chat = {a.key: a.value.string_value or a.value.int_value for a in spans[1].attributes}
    assert chat.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "openai"),
        ("gen_ai.conversation.id", world.session),
        ("gen_ai.usage.input_tokens", 10),
    }
    lines = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    ids = [(line.get("session"), line.get("reply_id"), bool(line.get("call_id"))) for line in lines]
    assert (world.session, reply.id, True) in ids


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_no_key_or_password_reaches_history_store_logs_traces_or_errors(world, tmp_path):
    echo = f"Your key {KEY} is no good."
    script = [HttpError(503, echo), Answer(calls=[Call("leak")]), HttpError(401, echo)]
    log = tmp_path / "log"
    with FakeProvider(*script) as provider, collector() as (otel, spans):
        async with world.connect() as client:
            with worker(world.env | provider.env | otel, log), pytest.raises(ReplyFailed) as failed:
                await (await client.start("boss", "go", session=world.session)).result()
            history = await client.temporal.get_workflow_handle(world.session).fetch_history()
            tables = schema.metadata.tables.values()
            rows = await client._store.read(
                lambda tx: [tx.execute(select(t)).all() for t in tables]
            )

    places = {
        "error": str(failed.value),
        "history": str([event.SerializeToString() for event in history.events]),
        "store": str([tuple(row) for table in rows for row in table]),
        "log": log.read_text(),
    }
    assert all("Your key *** is no good" in text for text in places.values())
    assert "perdure:***@" in places["store"]
    for text in (*places.values(), str(spans)):
        assert KEY not in text
        assert PASSWORD not in text
