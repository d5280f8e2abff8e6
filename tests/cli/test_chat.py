import jaxslide


def test_chat_undoes_saves_and_resumes(cli, model, tokenizer, tmp_path):
    chat = jaxslide.Chat(model, tokenizer, system="Be brief.", max_new_tokens=12)
    one, wrong, two, three = (
        chat.send("One"),
        chat.fork().send("Oops"),
        chat.send("Two\nlines"),
        chat.send("/three"),
    )
    script = f"One\nOops\n/undo\n\nTwo\\\nlines\n/regenerate\n/save {tmp_path}\n/quit\nNever\n"
    out = cli("chat", "--system=Be brief.", stdin=script.encode()).out
    assert out == f"{one}\n{wrong}\n{two}\n{two}\n"
    assert cli("chat", f"--resume={tmp_path}", stdin=b"//three").out == f"{three}\n"


def test_chat_outlives_a_mistake(cli):
    out, err = cli("chat", stdin=b"/undo\n" + b"x" * 3000 + b"\nHello\n", status=1)
    assert "Cannot undo" in err and "limit is 2048" in err
    assert out == cli("generate", "Hello").out


def test_saving_loses_neither_this_conversation_nor_another(cli, tmp_path, model, tokenizer):
    folder = tmp_path / "my chat"

    def saved():
        return jaxslide.Chat.load(model, tokenizer, folder).messages[::2]

    cli("chat", stdin=f"/save '{folder}'\nMine\n/save {folder}\n".encode())
    (tmp_path / "loop").symlink_to("loop")
    names = ["~nobody-here/a", tmp_path / "loop", tmp_path / ("x" * 300), folder]
    script = "".join(f"/save {name}\n" for name in names) + "Other\n"
    out, err = cli("chat", stdin=script.encode(), status=1)
    assert "home folder" in err and "too long" in err and "another conversation" in err
    assert out and saved() == [{"role": "user", "content": "Mine"}]
    cli("chat", f"--resume={folder}", stdin=f'More\n/save "{folder}"'.encode())
    assert len(saved()) == 2
