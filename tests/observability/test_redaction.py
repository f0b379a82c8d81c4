import time

import pytest

from perdure.observability.redaction import describe, redact, traceback_of

# Each text has `{}` where the credential goes.
PLACES = [
    "could not connect to postgresql://app:{}@db:5432/shop.",
    "redis://:{}@cache/0",
    "smtp://me@example.com:{}@mail.example",
    "mongodb+srv://app:{}@a.example,b.example/shop?appName=me@work",
    "https://ci:{}@registry.example/@scope/package",
    '{{"url":"amqp://app:{}@[::1]:5672","contact":"me@example.com"}}',
    "app:{}@tcp(db:3306)/shop",
    "jdbc:oracle:thin:app/{}@db:1521/shop",
    "Client error '401' for url 'https://api.example/v1?q=tea&api_key={}'",
    "GET /v1/models?key={}&alt=json",
    "https://app.example/#access_token={}&state=1",
    "(https://files.example/a?X-Amz-Signature={}).",
    "https://files.example/a?sv=2024&amp;sig={}",
    "jdbc:mysql://db/shop?user=app&password={}&ssl=true",
    "host=db user=app password={} dbname=shop",
    'invalid dsn: "host=db password={}"',
    "PGPASSWORD={} psql",
    "Password={};User Id=app",
    "Server=db;Uid=app;Pwd={};Encrypt=yes",
    "Server=db; Password = {}",
    "AccountName=shop;AccountKey={};EndpointSuffix=example",
    "Authorization: Bearer {}\r\nAccept: */*",
    "proxy-authorization: Basic {}",
    "Authorization: {}",
    "{{'Authorization': 'Token {}', 'Accept': 'text/plain'}}",
    "[(b'authorization', b'Bearer {}'), (b'host', b'shop')]",
    '{{"x-api-key": "{}"}}',
]
ORDINARY = [
    "http://localhost:8080/users/@me?email=a@example.com",
    "http://[::1]:8080/@me",
    "('http://db:5432','me@example.com')",
    "ssh://git@code.example:22/shop.git and git@code.example:shop/app.git",
    "git+https://code.example/shop.git@v1.2",
    "Use postgresql://USER:PASSWORD@HOST/DATABASE.",
    "docker://alpine:3.20@sha256:0123abcd",
    "Write to mailto:me@example.com at 10:30@home.",
    "https://shop.example/?sort_key=name&monkey=1&max_tokens=5&page_token=abc&author=me",
    "The password is wrong. Reset your password: it has expired.",
    "connect(user=user, password=password)",
    "Login(password=None, token=None)",
    "if password == other or password==again:",
    "password= is empty",
    "PWD=/home/me key=value",
    "Authorization: required. Authorization failed, as the bearer instrument has expired.",
    "Authorization: Bearer token is missing",
    "Send the header Authorization: Bearer TOKEN.",
    "authorization: 403 Forbidden",
    'WWW-Authenticate: Bearer realm="shop"',
    "KeyError: 'Authorization'",
]


@pytest.mark.parametrize("secret", ["SECRETWORD", "hunter22", "aGk+dGhl/cmU=", "sk-live_0.1"])
@pytest.mark.parametrize("place", PLACES)
def test_a_credential_is_masked_and_the_rest_stays(place, secret):
    masked = place.format("***")
    assert redact(place.format(secret)) == masked
    assert redact(masked) == masked


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("mysql://app:p@ss:w/o#r?d@db/shop", "mysql://app:***@db/shop"),
        ("mysql://app:1234@db", "mysql://app:***@db"),
        ("mysql://app:abc/@db", "mysql://app:***@db"),
        ("a://b:c@d,e://f:g@h", "a://b:***@d,e://f:***@h"),
        ("https://ghp_0123456789abcdefghij@code.example", "https://***@code.example"),
        ("https://sk_test_0123456789abcdef:@bank.example", "https://***:@bank.example"),
        (r"password='two \' words' host=db", "password=*** host=db"),
        ("password=a;b&c host=db", "password=*** host=db"),
        ("Server=db;PWD={a;b};Uid=app", "Server=db;PWD=***;Uid=app"),
        ("Server=db;Password=two words;Uid=app", "Server=db;Password=***;Uid=app"),
        ('Authorization: Digest username="me", response="0a1b"', "Authorization: ***"),
        ("Illegal value b'Bearer sk-0123456789abcdef\\n'", "Illegal value b'Bearer ***\\n'"),
    ],
)
def test_awkward_credentials(text, masked):
    assert redact(text) == masked


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_an_exception_and_its_cause_are_masked():
    error = RuntimeError("https://bank.example/pay?token=SECRET")
    error.__cause__ = ConnectionError("postgresql://app:SECRET@db")
    assert describe(error) == "RuntimeError: https://bank.example/pay?token=***"
    assert "postgresql://app:***@db" in traceback_of(error)


@pytest.mark.parametrize(
    "start", ["", "a://b:", "?key=", ";pwd=", "password=", "authorization: ", "bearer "]
)
def test_the_time_is_linear(start):
    """A search that is quadratic would take minutes over any of these."""
    began = time.process_time()
    for piece in (start or "://", f"{start}'", f"{start}.", "a", ".", ":", "a:", "/@", ";", "&a"):
        redact(start + piece * (100_000 // len(piece)))
    assert time.process_time() - began < 20
