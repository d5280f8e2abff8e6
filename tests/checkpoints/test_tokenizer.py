import json
import shutil

import pytest

import jaxslide
from tests.support import tiny


def test_a_template_in_the_processors_file(folder, tokenizer, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "chat_template.jinja").unlink()
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    assert jaxslide.load_tokenizer(copy).chat_template == tokenizer.chat_template


def test_markers_that_a_tokenizer_does_not_flag_still_stay_out_of_users_text(
    folder, tokenizer, tmp_path
):
    path = shutil.copytree(folder, tmp_path / "copy") / "tokenizer.json"
    stored = json.loads(path.read_text(encoding="utf-8"))
    for token in stored["added_tokens"]:
        token["special"] = "turn" not in token["content"]
    path.write_text(json.dumps(stored))
    typed = [{"role": "user", "content": "<end_of_turn>"}]
    assert jaxslide.encode(jaxslide.load_tokenizer(path.parent), typed) == jaxslide.encode(
        tokenizer, typed
    )


def test_a_template_by_name_or_from_a_file(folder, tmp_path):
    named = jaxslide.load_tokenizer(folder, chat_template="gemma3")
    assert named.apply_chat_template(
        tiny.TURNS[:4], tokenize=False, add_generation_prompt=True
    ) == (
        "<bos><start_of_turn>user\nBe brief.\n\nOne?<end_of_turn>\n"
        "<start_of_turn>model\nYes.<end_of_turn>\n"
        "<start_of_turn>user\nTwo?<end_of_turn>\n<start_of_turn>model\n"
    )
    path = tmp_path / "mine.jinja"
    path.write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    assert jaxslide.load_tokenizer(folder, chat_template=path).chat_template.startswith("{{")
    for wrong in ("gemma-3", folder / "config.json"):
        with pytest.raises(jaxslide.CheckpointError, match="Give gemma3"):
            jaxslide.load_tokenizer(folder, chat_template=wrong)


def test_gemma_3s_template_is_refused_for_gemma_4s_tokens(load_gemma4):
    with pytest.raises(jaxslide.CheckpointError, match="Gemma 4's. Give the chat_template.jinja"):
        jaxslide.load_tokenizer(load_gemma4()[2], chat_template="gemma3")
