"""Real libraries fail against loopback servers, and their exceptions are told apart."""

import asyncio
import socket
import sqlite3
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from perdure import OutcomeUnknown, ToolError
from perdure.core.safety.lost_requests import may_have_taken_effect
from tests.support.bank import Bank, closed_port

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def by_urllib(url, timeout):
    OPENER.open(url, data=b"", timeout=timeout).read()


def by_httpx(url, timeout, name="httpx"):
    __import__(name).post(url, timeout=timeout, trust_env=False).raise_for_status()


def by_httpx2(url, timeout):
    by_httpx(url, timeout, "httpx2")


def by_async_httpx2(url, timeout):
    import httpx2

    async def post():
        async with httpx2.AsyncClient(timeout=timeout, trust_env=False) as client:
            (await client.post(url)).raise_for_status()

    asyncio.run(post())


def by_requests(url, timeout):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        session.post(url, timeout=timeout).raise_for_status()


def by_aiohttp(url, timeout):
    import aiohttp

    async def post():
        patience = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with aiohttp.ClientSession(timeout=patience, raise_for_status=True) as session:
            await (await session.post(url)).read()

    asyncio.run(post())


def by_botocore(url, timeout):
    import botocore.config
    import botocore.session

    once = {"retries": {"total_max_attempts": 1}, "proxies": {}}
    config = botocore.config.Config(connect_timeout=timeout, read_timeout=timeout, **once)
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    session = botocore.session.get_session()
    session.set_config_variable("defaults_mode", "legacy")
    session.create_client("sqs", endpoint_url=url, config=config, **keys).list_queues()


def by_an_sdk_on_httpx(url, timeout):
    import openai

    client = openai.OpenAI(api_key="key", base_url=url, timeout=timeout, max_retries=0)
    client.post("", cast_to=object)


CLIENTS = [
    *(by_urllib, by_httpx, by_httpx2, by_async_httpx2, by_requests),
    *(by_aiohttp, by_botocore, by_an_sdk_on_httpx),
]


def failure_of(act, *arguments):
    try:
        act(*arguments)
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


@contextmanager
def full_backlog():
    """A port at which connecting times out, since nobody accepts."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            yield f"http://127.0.0.1:{address[1]}"


@pytest.mark.parametrize("post", CLIENTS)
def test_http_clients(post):
    unanswered, refused = ["close", "reset", "half", "500", "502", "504"], ["404", "429", "503"]
    with Bank() as bank:
        errors = {fate: failure_of(post, f"{bank.url}/{fate}", 30) for fate in unanswered + refused}
        errors["silence"] = failure_of(post, f"{bank.url}/silence", 0.3)
    errors["nobody listens"] = failure_of(post, closed_port(), 30)
    with full_backlog() as url:
        errors["nobody accepts"] = failure_of(post, url, 0.1)

    in_doubt = [fate for fate, error in errors.items() if may_have_taken_effect(error)]
    # The standard library has one exception for a timeout in connecting and in sending.
    cannot_tell = ["nobody accepts"] if post is by_urllib else []
    assert in_doubt == [*unanswered, "silence", *cannot_tell], errors


@pytest.mark.parametrize("status", [500, 502, 503, 504])
def test_a_status_that_requests_was_told_to_retry(status):
    import requests
    from requests.adapters import HTTPAdapter, Retry

    with Bank() as bank, requests.Session() as http:
        retry = Retry(total=0, status_forcelist=[status], allowed_methods=None)
        http.mount("http://", HTTPAdapter(max_retries=retry))
        http.trust_env = False
        error = failure_of(http.post, f"{bank.url}/{status}")
    assert may_have_taken_effect(error) == (status != 503)


def test_grpc():
    import grpc

    over = threading.Event()

    def serve(request, context):
        if request == b"silence":
            over.wait(30)
        context.abort(grpc.StatusCode[request.decode().upper()], "no")

    def ask(address, request, timeout=30):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            channel.unary_unary("/bank/pay")(request, timeout=timeout)

    handlers = {"pay": grpc.unary_unary_rpc_method_handler(serve)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("bank", handlers)]
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        codes = [b"internal", b"unavailable", b"not_found", b"invalid_argument"]
        errors = [failure_of(ask, address, code) for code in codes]
        errors += [failure_of(ask, address, b"silence", 0.3), failure_of(ask, "127.0.0.1:9", b"")]
        lost_then_refused = raised_over(
            lambda: ask(address, b"silence", 0.3), lambda: ask("127.0.0.1:9", b"")
        )
    finally:
        over.set()
        server.stop(0).wait()

    assert list(map(may_have_taken_effect, errors)) == [True, True, False, False, True, False]
    assert may_have_taken_effect(lost_then_refused)


def test_database_drivers(postgres, tmp_path):
    import psycopg
    import sqlalchemy

    url = postgres.new_database().replace("postgresql+psycopg", "postgresql")

    def by_psycopg(url, statement):
        with psycopg.connect(url) as connection:
            connection.execute(statement)

    def by_sqlalchemy(url, statement):
        url = url.replace("postgresql:", "postgresql+psycopg:")
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            connection.exec_driver_sql(statement)

    for run in (by_psycopg, by_sqlalchemy):
        errors = [
            failure_of(run, url, "SELECT pg_terminate_backend(pg_backend_pid())"),
            failure_of(run, url, "SELECT 1 / 0"),
            failure_of(run, url, "SELECT timeout FROM closed_connection"),
            failure_of(run, "postgresql://app@127.0.0.1:9/db", "SELECT 1"),
        ]
        assert list(map(may_have_taken_effect, errors)) == [True, False, False, False], errors
        lost = partial(run, url, "SELECT pg_terminate_backend(pg_backend_pid())")
        refused = partial(run, "postgresql://app@127.0.0.1:9/db", "SELECT 1")
        assert may_have_taken_effect(raised_over(lost, refused))
    assert not may_have_taken_effect(failure_of(sqlite3.connect, tmp_path / "no" / "db"))


def throw(error):
    raise error


def raised_over(earlier, later, *, is_cause=False):
    """What comes of meeting `later`, an exception or a function, while handling `earlier`."""

    def fail():
        try:
            earlier()
        except Exception as error:
            if is_cause:
                raise later from error
            later() if callable(later) else throw(later)

    return failure_of(fail)


def test_a_failure_counts_wherever_it_is_in_the_chain():
    with Bank() as bank:

        def lost():
            by_requests(f"{bank.url}/close", 30)

        def refused():
            by_requests(closed_port(), 30)

        circle = ValueError()
        circle.__cause__ = circle
        in_doubt = [
            raised_over(lost, RuntimeError("Payment failed"), is_cause=True),
            raised_over(lost, KeyError("receipt")),
            raised_over(lost, refused),
            raised_over(refused, lost),
            raised_over(refused, TimeoutError()),
            ExceptionGroup("both", [failure_of(refused), failure_of(lost)]),
            raised_over(lambda: throw(OutcomeUnknown()), ValueError()),
            subprocess.TimeoutExpired("pay", 1),
            ConnectionError("postgresql://app@db"),
        ]
        plain = [
            raised_over(refused, RuntimeError("The bank is down"), is_cause=True),
            raised_over(lost, ToolError("The quote timed out, so nothing was paid"), is_cause=True),
            ValueError("timeout must be positive"),
            FileNotFoundError(),
            circle,
        ]

    assert [error for error in in_doubt if not may_have_taken_effect(error)] == []
    assert list(filter(may_have_taken_effect, plain)) == []
