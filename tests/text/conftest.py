import pytest

from jaxslide import Chat


@pytest.fixture
def chat(model, tokenizer):
    return Chat(model, tokenizer, system="Be brief.", max_new_tokens=12, max_rewind=0)
