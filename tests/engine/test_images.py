"""Images in prompts, conversations and the command line."""

import io
import json

import numpy as np
import pytest

import jaxslide
from jaxslide.cli.main import main
from jaxslide.engine import conversation
from tests.support import chats, tiny
from tests.support.checks import close, image_logits
from tests.support.pictures import PAN_AND_SCAN, A, B, C, picture, processor


def user(text, count=0):
    return {
        "role": "user",
        "content": [*[{"type": "image"}] * count, {"type": "text", "text": text}],
    }


def their_inputs(messages, images, **options):
    from transformers import Gemma3Processor

    tokenizer = tiny.tokenizer()
    for name, token in {"boi": tiny.BOI, "eoi": tiny.EOI, "image": tiny.SOFT}.items():
        setattr(tokenizer, f"{name}_token", tokenizer.convert_ids_to_tokens(token))
        setattr(tokenizer, f"{name}_token_id", token)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    both = Gemma3Processor(processor(8), tokenizer, image_seq_length=4)
    inputs = both(text=text, images=images or None, add_special_tokens=False, **options)
    return inputs["input_ids"][0], np.array(inputs.get("pixel_values", []))


def check_last_reply(seeing, chat, images):
    """The reply's log-probabilities are transformers', given the whole conversation afresh."""
    ids, pixels = their_inputs(chat.messages[:-1], images)
    tokens = chat.last.tokens[0, : chat.last.lengths[0]].tolist()
    expected = image_logits(seeing.theirs, [*ids, *tokens], pixels)[len(ids) - 1 : -1]
    close(chat.last.logprobs[0, : len(tokens)], tiny.log_softmax(expected).max(-1))


@pytest.fixture(scope="module")
def tokenizer(seeing):
    return jaxslide.load_tokenizer(seeing.folder)


def test_prompts_match_the_processor_however_the_images_are_given(seeing, tokenizer):
    wide = picture(700, 300).convert("RGB")
    expected = their_inputs([user("Look", 2)], [wide, A], **PAN_AND_SCAN)
    inline = user("Look", 2)
    inline["content"][0] = {"type": "image", "image": wide}
    rendered = tokenizer.apply_chat_template([inline], tokenize=False, add_generation_prompt=True)
    for prompt, images in [
        ([{"role": "user", "content": "Look"}], [wide, A]),
        ([user("Look", 2)], [wide, A]),
        ([inline], A),
        (rendered, [wide, A]),
    ]:
        ours = jaxslide.encode_with_images(
            seeing.model, tokenizer, prompt, images, pan_and_scan=True
        )
        assert ours[0] == expected[0]
        close(ours[1], expected[1], atol=1e-6)


def test_text_stays_text_and_counts_must_match(seeing, model, tokenizer):
    def encode(prompt, images, reader=seeing.model):
        return jaxslide.encode_with_images(reader, tokenizer, prompt, images)[0]

    for prompt in ([user("<start_of_image><image_soft_token>")], "<image_soft_token>"):
        ids = encode(prompt, A)
        assert (ids.count(tiny.BOS), ids.count(tiny.BOI), ids.count(tiny.SOFT)) == (1, 1, 4)
    for arguments, message in [
        (([user("Hi", 2)], A), "places for 2 images, and 1"),
        (([user("Hi", 1)], ()), "places for 1 images, and 0"),
        (("<bos>Hi", A), "places for 0 images, and 1"),
        (("<start_of_image> Hi", A), "only text"),
        (("Hi", A, model), "vision=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            encode(*arguments)


def test_a_conversation_encodes_each_image_once(seeing, tokenizer, tmp_path, monkeypatch):
    encoded, encode = [], conversation.encode_images
    monkeypatch.setattr(conversation, "encode_images", lambda *a: encoded.append(1) or encode(*a))
    chat = jaxslide.Chat(seeing.model, tokenizer, max_new_tokens=5, max_rewind=0)
    seen = []
    for message, images in [("One", [A]), ("None", []), ("Two", [B, C])]:
        chat.send(message, images=images)
        check_last_reply(seeing, chat, seen := seen + images)
    chat.undo(2)  # further than the rings go back
    chat.save(tmp_path / "chat")
    chat.send("Again")
    check_last_reply(seeing, chat, [A])
    resumed = jaxslide.Chat.load(seeing.model, tokenizer, tmp_path / "chat", max_new_tokens=5)
    resumed.regenerate()
    check_last_reply(seeing, resumed, [A])
    assert len(encoded) == 3
    with pytest.raises(jaxslide.CacheError, match="vision=True"):
        jaxslide.Chat.load(jaxslide.load(seeing.folder), tokenizer, tmp_path / "chat")


def test_another_image_with_the_same_ids_is_not_taken_from_the_cache(seeing, tokenizer):
    chat = jaxslide.Chat(seeing.model, tokenizer, max_new_tokens=5)
    chat.send("What?", images=A)
    chat.undo()
    chat.send("What?", images=B)
    check_last_reply(seeing, chat, [B])


def test_every_entry_point_gives_the_same_text(seeing, tokenizer, tmp_path, capsys, monkeypatch):
    model, options = seeing.model, {"max_new_tokens": 5}
    A.save(a := tmp_path / "a.png")
    B.save(b := tmp_path / "b.png")
    shares = [[a, B], [], C]
    expected = [jaxslide.Chat(model, tokenizer, **options).send("Hi", images=x) for x in shares]
    assert len(set(expected)) > 1
    assert (
        jaxslide.complete(model, tokenizer, [[user("Hi")]] * 3, images=shares, **options)
        == expected
    )
    pieces = jaxslide.stream(model, tokenizer, [user("Hi")], images=[a, b], **options)
    assert "".join(pieces) == expected[0]

    flags = ["--model", str(seeing.folder), "--max-new-tokens=5", "--image", str(a)]
    assert main(["generate", "Hi", *flags, "--image", str(b), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == expected[0]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image {b}\nHi\n"))
    assert main(["chat", *flags]) == 0 and capsys.readouterr().out == expected[0] + "\n"
    assert main(["generate", "Hi", "--image", str(a)]) == 1
    assert "no vision tower" in capsys.readouterr().err


def test_openais_image_parts_are_images_in_prompts_and_histories(
    seeing, model, tokenizer, tmp_path
):
    A.save(path := str(tmp_path / "a.png"))
    text_only, model, question = model, seeing.model, {"type": "text", "text": "What?"}
    ids, pixels = jaxslide.encode_with_images(model, tokenizer, [chats.U("What?")], [path])
    for part in (
        {"type": "image_url", "image_url": {"url": path, "detail": "auto"}},
        {"type": "input_image", "image_url": path},
    ):
        found = jaxslide.encode_with_images(model, tokenizer, [chats.U([part, question])])
        assert found[0] == ids and (found[1] == pixels).all()
        with pytest.raises(ValueError, match="text only"):
            jaxslide.complete(text_only, tokenizer, [[chats.U([part, question])]])
    begun, _ = jaxslide.encode_with_images(model, tokenizer, [chats.U("What?"), chats.A("a")], path)
    assert begun[:-1] == ids

    chat = jaxslide.Chat(model, tokenizer, messages=[chats.U([part, question])], max_new_tokens=5)
    fresh = jaxslide.Chat(model, tokenizer, max_new_tokens=5)
    assert chat.regenerate() == fresh.send("What?", images=path)
    chat.model = jaxslide.load(seeing.folder, vision=True)
    with pytest.raises(ValueError, match="another vision tower"):
        chat.model = text_only
    with pytest.raises(ValueError, match="places for 1 images"):
        jaxslide.Chat(model, tokenizer, messages=chat.messages)
