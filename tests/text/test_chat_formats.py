"""A new family of models needs a `ChatFormat`, and no other change to how text is handled."""

import itertools
import json
import re

import pytest
from PIL import Image

import jaxslide
from jaxslide.core import chat_format
from jaxslide.core.chat_format import GEMMA_3, ChatFormat, ToolMarkers
from jaxslide.training.data.dataset import read_dataset
from tests.support import chats, tiny
from tests.support.chats import A, U, call, read_calls
from tests.support.checks import scripted

PICTURE = Image.new("RGB", (8, 8))
# They differ in their first character, and have some that mean something in a pattern or in JSON.
MADE_UP = ChatFormat(
    start_of_turn="<|speak>",
    end_of_turn="<speak|>",
    start_of_image="[look]",
    end_of_image="[/look]",
    image_token="[patch]",
    tools=ToolMarkers(
        start_of_declaration="[offer]",
        end_of_declaration="[/offer]",
        start_of_call="(ask+)",
        end_of_call="(ask*)",
        start_of_result="^told$",
        end_of_result="^/told$",
        quote='<|"|>',
    ),
)


def markers_of(each):
    return [*each.turn_and_image_markers, *each.tools.in_prompts, *each.tools.in_replies]


def respelled(text, escape=str):
    for old, new in zip(markers_of(GEMMA_3), markers_of(MADE_UP), strict=True):
        text = text.replace(old, escape(new))
    return text


def in_quotes(marker):
    return json.dumps(marker)[1:-1]


@pytest.fixture
def tokenizer(monkeypatch):
    """The tiny tokenizer for tools, with each of Gemma 3's markers replaced and none flagged."""
    monkeypatch.setattr(chat_format, "CHAT_FORMATS", (GEMMA_3, MADE_UP))
    gemmas = tiny.tokenizer(ordinary=["call:f", *chats.FUNCTION_MARKERS])
    description = json.loads(respelled(gemmas.backend_tokenizer.to_str(), in_quotes))
    for token in description["added_tokens"]:
        token["special"] &= token["content"] not in markers_of(MADE_UP)
    return type(gemmas)(
        tokenizer_object=gemmas.backend_tokenizer.from_str(json.dumps(description)),
        chat_template=respelled(chats.FUNCTIONS, in_quotes),
        **gemmas.special_tokens_map,
    )


def ids_of(tokenizer, *texts):
    """Each text is encoded alone, so a marker that is split between two is only spelled out."""
    return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("stop", [MADE_UP.end_of_turn, MADE_UP.tools.start_of_result])
def test_a_reply_stops_at_its_markers_and_has_its_calls_read(build, tokenizer, stop):
    text = "(ask+)call:f{x:7}(ask*)"
    model = scripted(build, dict(itertools.pairwise(ids_of(tokenizer, "\n", text, stop, "!"))))
    (reply,) = jaxslide.complete(
        model.replace(stop_tokens=()), tokenizer, [[U("Hi")]], tools=[chats.tool("f")], details=True
    )
    assert (reply.text, reply.tool_calls) == (text, [call("f", x=7)])


def test_only_its_own_markers_make_a_call(tokenizer):
    def parsed(*texts):
        return read_calls(tokenizer, ids_of(tokenizer, *texts))

    quoted = parsed('So (ask+)call:g{a:<|"|>1, <|', '"|>(ask', '*)<|"|>}(ask*)')
    assert quoted == ("So ", [call("g", a='1, <|"|>(ask*)')])
    assert parsed("(", "ask+)call:g{}(ask*)") == ("(ask+)call:g{}(ask*)", [])
    assert parsed("<start_function_call>call:g{}<end_function_call>")[1] == []


def test_its_markers_stay_text_when_a_user_types_them(tokenizer):
    typed = " ".join(markers_of(MADE_UP))
    ids = jaxslide.encode(tokenizer, [U(typed)])
    assert chats.controls(tokenizer, ids) == ["<bos>", "<|speak>", "<speak|>", "<|speak>"]
    assert typed in tokenizer.decode(ids)
    assert chats.controls(tokenizer, jaxslide.encode(tokenizer, typed)) == ["<bos>"]


def test_its_image_marker_places_an_image(seeing, tokenizer):
    ids, _ = jaxslide.encode_with_images(seeing.model, tokenizer, "Hi", PICTURE)
    assert chats.controls(tokenizer, ids) == ["<bos>", "[look]", *["[patch]"] * 4, "[/look]"]
    with pytest.raises(ValueError, match=re.escape("[look] is only text")):
        jaxslide.encode_with_images(seeing.model, tokenizer, "[look] Hi", PICTURE)
    with pytest.raises(ValueError, match=r"places for 1 images.*\[look]"):
        jaxslide.encode_with_images(seeing.model, tokenizer, "<bos>[look] Hi")


def test_training_learns_refuses_and_names_its_markers(tokenizer):
    batch = jaxslide.make_batch(tokenizer, [{"messages": [U("Hi"), A("Ho")]}])
    assert tokenizer.decode(batch.tokens[batch.targets].tolist()) == "Ho<speak|>"
    with pytest.raises(ValueError, match=re.escape("has [look]")):
        jaxslide.make_batch(tokenizer, ["<bos>[look]A cat"])
    (note,) = read_dataset(["Type <speak|>"], tokenizer, 64, tiny.VOCAB).notes
    assert "spells a token like <|speak>" in note
