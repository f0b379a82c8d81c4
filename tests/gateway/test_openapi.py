"""Schemathesis finds no 5xx, and no answer that the OpenAPI document does not describe.

PERDURE_FUZZ=100 makes that many requests to each route, after every boundary case.
"""

import asyncio
import json
import os
import sys

import pytest

from perdure import Limits
from perdure.gateway import EventStream
from tests.gateway.shop import say, shop

EXAMPLES = int(os.environ.get("PERDURE_FUZZ", 0))
CHECKS = "not_a_server_error status_code_conformance content_type_conformance"
CHECKS += " response_schema_conformance response_headers_conformance"


@pytest.mark.timeout(300 + 10 * EXAMPLES)
async def test_the_document_describes_every_answer(gateway, world, tmp_path, monkeypatch):
    # A stream that never ends cannot be checked, so each is cut short.
    monkeypatch.setattr(EventStream, "_fail_on_shutdown", lambda self: asyncio.sleep(0.05))
    async with gateway(shop(), limits=Limits(requests_per_minute=10**6)) as g:
        token = await g.token("adam", "admin")
        admin = await g.http(token)
        parked = await say(admin, world.session, "refund 5")
        await say(admin, f"{world.session}-idle", "Hi")

        # Random ids would find nothing but 404s.
        document = (await admin.get("/openapi.json")).json()
        known = {
            "session": [world.session, f"{world.session}-idle", f"{world.session}\0"],
            "reply_id": [parked["reply_id"], "\0"],
            "call_id": ["call_1", "\0"],
            "agent": ["shop"],
        }
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                for parameter in operation.get("parameters", ()):
                    if parameter["in"] == "path":
                        parameter["schema"]["enum"] = known[parameter["name"]]
                if method == "delete" or path.endswith("/interrupt"):  # the rest need those two
                    operation["parameters"][0]["schema"]["enum"] = [f"{world.session}-absent"]
        document["components"]["schemas"]["NewMessage"]["properties"]["agent"]["enum"] = ["shop"]
        (tmp_path / "openapi.json").write_text(json.dumps(document))

        options = {
            "url": g.url,
            "header": f"Authorization: Bearer {token}",
            "checks": ",".join(CHECKS.split()),
            "phases": "coverage,fuzzing" if EXAMPLES else "fuzzing",
            "max-examples": EXAMPLES or 8,
            "seed": 14,
            "generation-database": "none",
            "suppress-health-check": "all",
            "request-timeout": 120,
        }
        command = ["-m", "schemathesis.cli", "run", "openapi.json", "--no-shrink", "--no-color"]
        fuzzer = await asyncio.create_subprocess_exec(
            sys.executable,
            *command,
            *(f"--{name}={value}" for name, value in options.items()),
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            report = (await fuzzer.communicate())[0].decode()
        finally:
            if fuzzer.returncode is None:
                fuzzer.kill()
    print(report)
    assert fuzzer.returncode == 0
    assert f"Tested: {sum(map(len, document['paths'].values()))}" in report
