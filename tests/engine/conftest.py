from types import SimpleNamespace

import pytest

from jaxslide import Chat


@pytest.fixture
def chat(model, tokenizer):
    return Chat(model, tokenizer, system="Be brief.", max_new_tokens=12, max_rewind=0)


@pytest.fixture(autouse=True)
def one_size_of_chunk(monkeypatch):
    """Each size is a program of its own, and `tests/decoding` has them all."""
    sizes = SimpleNamespace(prefill_chunk=lambda: 16)
    monkeypatch.setattr("jaxslide.decoding.prefill.backend", sizes)
