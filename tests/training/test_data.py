import json

import pytest

from jaxslide.training.data import read_dataset
from tests.support.tiny import TURNS, VOCAB

RECORDS = [{"messages": TURNS}, {"prompt": "Café?", "completion": "Oui\u2028!"}, {"text": "Plain"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(data, name="data.jsonl", max_length=512):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_dataset(tmp_path / name, tokenizer, max_length, VOCAB)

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
        (json.dumps({"messages": TURNS[1:2] + TURNS[1:]}), "alternate"),
        ('{"messages": [{"role": "tool", "content": "x"}]}', "role 'tool'"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(read, bad, cause):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{cause}"):
        read(f"{LINES[0]}\n\n{bad}\n{LINES[1]}\n")
    with pytest.raises(ValueError, match=f"line 3: .*{cause}"):
        read(f"[\n{LINES[0]},\n{bad},\n{LINES[1]}\n]")


def test_files_that_are_no_training_data(read):
    for data, name, cause in [
        ("a,b\n1,2", "data.csv", "Convert it first"),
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
    assert (dataset.split, dataset.cut, dataset.dropped) == ([1], [2], [3])
    assert max(len(example.tokens) for example in dataset.examples) == 32
    text = "".join(tokenizer.decode(example.tokens[1:]) for example in dataset.examples[:-1])
    assert text == "x" * 100 + "<eos>"


def test_control_tokens_that_stay_text_are_pointed_out(read):
    turn = "<start_of_turn>user"
    records = [
        {"text": f"<bos>{turn}"},
        {"text": turn},
        {"prompt": f"<bos>{turn}", "completion": "a"},
    ]
    assert read("\n".join(map(json.dumps, records))).spelled == [2, 3]
