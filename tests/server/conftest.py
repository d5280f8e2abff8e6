"""A server in this process. No model runs here: see `stand_ins`."""

import contextlib
from types import SimpleNamespace

import pytest

import jaxslide
from tests.support import stand_ins
from tests.support.servers import API_KEY


@pytest.fixture
def serve(model, monkeypatch):
    pytest.importorskip("fastapi")
    openai = pytest.importorskip("openai")
    from fastapi.testclient import TestClient

    from jaxslide.server.app import create_app

    def serve(tokenizer, choose=stand_ins.by_sum, model=model, **options):
        stand_ins.install(monkeypatch, choose)
        engine = jaxslide.Engine(model, tokenizer, batch_size=2)
        app = create_app(engine, "tiny", **{"api_key": API_KEY, "max_queue": 4} | options)
        http = TestClient(app, "http://127.0.0.1", raise_server_exceptions=False)
        open_clients.enter_context(http)
        address = "http://127.0.0.1/v1"
        client = openai.OpenAI(base_url=address, api_key=API_KEY, http_client=http, max_retries=0)
        return SimpleNamespace(app=app, engine=engine, http=http, client=client)

    with contextlib.ExitStack() as open_clients:
        yield serve


@pytest.fixture
def server(serve, tokenizer):
    return serve(tokenizer)
