import pytest

from tests.models.servers import APIS, FakeProvider


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def no_certificates(monkeypatch, tmp_path):
    # Nothing here uses TLS, and loading certificates would take most of each test's time.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def server(monkeypatch, no_certificates):
    with FakeProvider() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
async def make(server):
    """Makes models that talk to `server`, and closes them afterwards."""
    models = []

    def make(*arguments, **parameters):
        models.append(server.model(*arguments, **parameters))
        return models[-1]

    yield make
    for model in models:
        await model.aclose()
