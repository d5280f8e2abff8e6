import json
import shutil

import jaxslide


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
