import csv
import hashlib
import io
import json
import sys

import pytest

from jaxslide.training.data.dataset import read_dataset, show_targets
from jaxslide.training.data.rows import Example
from jaxslide.training.recipe import Recipe
from jaxslide.training.run_identity import run_identity
from tests.support.tiny import TURNS, VOCAB

RECORDS = [{"messages": TURNS}, {"prompt": "Café?", "completion": "Oui\u2028!"}, {"text": "Plain"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(data, name="data.jsonl", max_length=512):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        dataset = read_dataset(tmp_path / name, tokenizer, max_length, VOCAB)
        return dataset._replace(examples=list(dataset.examples))

    return read


@pytest.mark.parametrize("name", ["data.jsonl", "data.json", "data.txt"])
@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + "\r\n".join(LINES),
        "\n\n" + "\n  \n".join(LINES) + "\n\n",
        "\n".join(LINES).encode("utf-16"),
        json.dumps(RECORDS),
        "\ufeff"
        + json.dumps([{"id": 1, **record} for record in RECORDS], indent=2, sort_keys=True),
    ],
    ids=["BOM and CRLF", "blank lines", "UTF-16", "array", "pretty array with extra keys"],
)
def test_resavings_read_the_same(read, data, name):
    expected = read("\n".join(LINES))
    assert len(expected.examples) == 3 and read(data, name) == expected


def test_plain_text_is_one_example_for_each_paragraph(read):
    expected = read(json.dumps([{"text": "[1] One\nand {two}"}, {"text": "Three"}]))
    assert read("\ufeff\r\n[1] One\r\nand {two}\r\n \r\n\r\nThree\r\n", "data.txt") == expected


@pytest.mark.parametrize(
    "bad, cause",
    [
        ('{"text": "cut off"', "not valid JSON"),
        ('{"question": "?"}', r"needs `messages`.*\['question'\]"),
        ('{"prompt": "a", "completion": 4}', "completion must be a non-empty string"),
        ('{"text": ""}', "non-empty"),
        ("42", "must be an object"),
        (json.dumps({"messages": TURNS[:2]}), "no assistant turn"),
        (json.dumps({"messages": TURNS[2:]}), "alternate"),
        ('{"messages": [{"role": "bot", "content": "x"}]}', "role 'bot'"),
        ('{"text": "a", "x": ' + "[" * 5000 + "]" * 5000 + "}", "limit of 100 levels"),
        ("// a comment", "a comment"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(read, bad, cause):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{cause}"):
        read(f"{LINES[0]}\n\n{bad}\n{LINES[1]}\n")
    with pytest.raises(ValueError, match=f"line 3: .*{cause}"):
        read(f"[\n{LINES[0]},\n{bad},\n{LINES[1]}\n]")


def test_files_that_are_no_training_data(read):
    for data, name, cause in [
        ("a,b", "data.xlsx", "Convert it first"),
        ("Once upon a time".encode("utf-16-le"), "data.txt", "UTF-16 without a byte-order mark"),
        (LINES[0].encode("utf-16-be"), "data.jsonl", "UTF-16 without a byte-order mark"),
        ("abc".encode("utf-16")[:-1], "data.txt", "damaged UTF-16"),
        ("version https://git-lfs.github.com/spec/v1\n", "data.parquet", "Git LFS pointer"),
        ("# Exported today\n" + LINES[1], "data.txt", "line 2.*comment"),
        (repr(RECORDS[2]), "data.txt", "double quotes"),
        ("a,b\n1,2", "data.csv", "no header row"),
        ("prompt,completion\na,b\nc,d,e", "data.csv", "line 3.*3 cells"),
        ('prompt,completion\n"a\nb",c\nd,"e\nf,g', "data.csv", "line 4.*not valid CSV"),
        ("prompt,completion\na,", "data.csv", r"line 2.*\['prompt'\]"),
        ("text,Text\na,b", "data.csv", "two columns"),
        ('{"text": "a", "label": false}', "data.jsonl", "no examples: 1 with a false `label`"),
        (b"ok\ncaf\xe9", "data.txt", "line 2.*UTF-8"),
        ("\n", "data.jsonl", "no examples"),
        (f"[{LINES[0]},", "data.json", "no closing"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(data, name)


def test_long_examples_are_counted_and_long_text_loses_nothing(read, tokenizer):
    records = [
        {"text": "x" * 100},
        {"prompt": "a", "completion": "b" * 50},
        {"prompt": "a" * 50, "completion": "b"},
    ]
    dataset = read("\n".join(map(json.dumps, records)), max_length=32)
    assert dataset.notes == {
        f"longer than --max-length 32 and {treatment}": (1, f"line {line}")
        for line, treatment in enumerate(["split", "cut short", "left out"], 1)
    }
    assert max(len(example.tokens) for example in dataset.examples) == 32
    text = "".join(tokenizer.decode(example.tokens[1:]) for example in dataset.examples[:-1])
    assert text == "x" * 100 + "<eos>"


def test_control_tokens_that_stay_text_are_pointed_out(read):
    turn = "<start_of_turn>user"
    records = [
        {"text": f"<bos>{turn}"},
        {"text": turn},
        {"prompt": f"Explain {turn}", "completion": "a"},
    ]
    ((text, note),) = read("\n".join(map(json.dumps, records))).notes.items()
    assert "learned as plain text" in text and note == (2, "line 2")


PAIRS = [("Café, or tea?", 'He said "no";\n\nthen left'), ("NA", "007")]


def table(delimiter=",", header=("prompt", "completion"), above=()):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([*above, header, *PAIRS, ["", ""]])
    return file.getvalue()


@pytest.mark.parametrize(
    "data, name",
    [
        (table(), "data.csv"),
        ("\ufeff" + table(";", ["Prompt ", "COMPLETION"]), "data.CSV"),
        ("sep=;\r\n" + table(";"), "data.csv"),
        (table(above=[["My data", ""], []]), "data.csv"),
        (table("\t", ["instruction", "output"]), "data.tsv"),
        (table("\t").encode("utf-16"), "data.txt"),
    ],
    ids=["plain", "semicolons", "sep", "title", "tabs", "Excel's Unicode text"],
)
def test_tables_as_spreadsheets_save_them(read, data, name):
    expected = read(json.dumps([{"prompt": a, "completion": b} for a, b in PAIRS]))
    assert read(data, name) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ['"To be"', "b", "c", "d"],
        ["a", '"To be', "c", "d"],
        ["a", '"To be" is a verb', 'so "they" say', '"x"'],
        ['"Open', "b", '"again', "d"],
    ],
    ids=str,
)
def test_a_quote_in_a_table_of_tabs_is_text_where_no_writer_would_put_it(read, cells):
    pairs = [cells[:2], cells[2:]]
    expected = read(json.dumps([{"prompt": a, "completion": b} for a, b in pairs]))
    assert read("\n".join(map("\t".join, [["prompt", "completion"], *pairs])), "d.tsv") == expected
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        writer = csv.writer(file := io.StringIO(), delimiter="\t", quoting=quoting)
        writer.writerows([["prompt", "completion"], *pairs])
        assert read(file.getvalue(), "d.tsv") == expected


@pytest.mark.parametrize("rows", ['a\t"To be\nb\tc\nd\tsaid he"', 'a\t"To be, or not"'])
def test_a_quote_that_could_be_either_is_refused_with_its_line(read, rows):
    with pytest.raises(ValueError, match="line 3: The quotes in this row may be"):
        read(f"prompt\tcompletion\nx\ty\n{rows}", "data.tsv")


def test_a_space_after_each_delimiter_is_layout_only_if_the_header_has_it(read):
    typed = read('prompt, completion\nHi, "Yes, sir"', "data.csv")
    assert typed == read('{"prompt": "Hi", "completion": "Yes, sir"}')
    assert read("id,text\n1, indented", "data.csv") == read('{"text": " indented"}')


@pytest.mark.parametrize("empty", ["Skip,,,Skip is rendered here", "Skip,, ,", "Skip"])
def test_an_empty_cell_for_an_output_reads_like_an_empty_string(read, empty):
    table = read(f"instruction,input,output,text\nHi,,Ahoy,\n{empty}", "data.csv")
    lines = '\n{"instruction": "Hi", "output": "Ahoy"}\n{"instruction": "Skip", "output": ""}'
    assert table == read(lines)


def test_parquet(read, tmp_path, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    columns = {name: [each.get(name) for each in RECORDS] for record in RECORDS for name in record}
    parquet.write_table(pyarrow.table(columns), tmp_path / "made")
    data = (tmp_path / "made").read_bytes()
    assert read(data, "data.parquet") == read(data, "unnamed") == read("\n".join(LINES))
    with pytest.raises(ValueError, match="damaged Parquet"):
        read(data[:-20], "data.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="`parquet` extra"):
        read(data, "data.parquet")


def test_a_slow_read_shows_progress(read, monkeypatch, capsys):
    read(LINES[0])
    assert not capsys.readouterr().err
    monkeypatch.setattr("jaxslide.text.files._SECONDS_BEFORE_PROGRESS", 0)
    read(LINES[0])
    assert "Reading" in capsys.readouterr().err


def test_an_example_is_shown_with_its_targets_marked(read, tokenizer):
    (example,) = read(
        json.dumps({"prompt": "x" * 600, "completion": "Yes"}), max_length=999
    ).examples
    shown = show_targets(tokenizer, example)
    assert shown.endswith("model\n[[Yes<end_of_turn>]]\n") and "more characters" in shown


def test_the_datas_fingerprint_is_the_one_that_released_runs_stored(model, tokenizer, tmp_path):
    (tmp_path / "data.txt").write_text("a\n\nb")
    examples = read_dataset(tmp_path / "data.txt", tokenizer, 9, VOCAB).examples
    recipe = Recipe(**dict.fromkeys(Recipe.__dataclass_fields__, 2) | {"epochs": None})
    listed = [Example([2, token, 1], [False, True, True]) for token in (69, 70)]
    assert repr(listed[0]).startswith("Example(tokens=[2, 69, 1], targets=[False")
    expected = hashlib.sha256(repr(listed).encode()).hexdigest()
    assert run_identity(recipe, model, examples, examples, None)["data"] == expected
