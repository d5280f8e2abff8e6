"""Records into packed rows, and records that come packed."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxslide import make_batch
from jaxslide.training.data.dataset import read_dataset
from jaxslide.training.data.packing import fill_rows
from jaxslide.training.data.rows import Example
from tests.support.checks import same_tree
from tests.support.tiny import BOI, VOCAB, ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def record(length, seed):
    return {
        "input_ids": ids(length, seed, BOI),
        "completion_mask": np.arange(length) >= length // 2,
    }


def documents(batch):
    """The tokens and targets of each document in a batch, sorted."""
    segments = batch.tokens > 0 if batch.segments is None else batch.segments
    return sorted(
        (tokens[numbers == number].tolist(), targets[numbers == number].tolist())
        for tokens, targets, numbers in zip(batch.tokens, batch.targets, segments, strict=True)
        for number in set(numbers.tolist()) - {0}
    )


@given(st.lists(st.integers(1, 40), max_size=60))
def test_each_example_is_in_one_row_that_has_room(sizes):
    rows = fill_rows(sizes, 40)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    filled = sorted(sum(sizes[index] for index in row) for row in rows)
    assert all(0 < each <= 40 for each in filled)
    assert len(filled) < 2 or filled[0] + filled[1] > 40


@pytest.mark.parametrize("length", [512, 1024, 2048])
def test_rows_are_95_percent_full_and_hold_every_record(tokenizer, length):
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(16), np.log(512), 400)).astype(int)
    records = [record(size, seed) for seed, size in enumerate(sizes)]
    batch = make_batch(tokenizer, records, pack=True, length=length)
    assert batch.tokens.shape[1] == length and (batch.segments > 0).mean() > 0.95
    assert not batch.targets[batch.segments == 0].any()
    assert documents(batch) == documents(make_batch(tokenizer, records))

    examples = read_dataset(records, tokenizer, length, VOCAB).examples
    rows = examples.packed(length, seed=0)
    assert rows.count_tokens() == sizes.sum() > 0.95 * len(rows) * length
    assert rows.count_targets() == batch.targets.sum()
    assert list(rows) == list(examples.packed(length, 0)) != list(examples.packed(length, 1))


def test_packing_says_what_it_shortens_and_refuses_pairs(tokenizer):
    with pytest.warns(UserWarning, match="1 longer than 16 tokens and split; 1 .* cut short"):
        batch = make_batch(tokenizer, ["a" * 20, record(20, 0)], pack=True, length=16)
    assert batch.targets.sum() == 21 + 6
    assert make_batch(tokenizer, ["a" * 20, "b", "c"], pack=True).tokens.shape == (1, 32)
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    with pytest.raises(ValueError, match="pairs.*pack=True"):
        make_batch(tokenizer, pairs, pack=True)
    with pytest.raises(ValueError, match="pairs.*--pack"):
        read_dataset(pairs, tokenizer, 64, VOCAB).examples.packed(64, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"seq_lengths": [4, 2]},
        {"position_ids": [0, 1, 2, 3, 0, 1], "token_type_ids": [0] * 6},
        {"position_ids": "[0, 1, 2, 3, 0, 1]", "seq_idx": [0, 0, 0, 0, 1, 1]},
        {"cu_seq_lens_q": [0, 4, 6], "cu_seq_lens_k": [0, 4, 6]},
        {"segment_ids": [7, 7, 7, 7, 3, 3]},
        {"attention_mask": [1, 1, 1, 1, 2, 2]},
    ],
    ids=str,
)
def test_a_record_that_comes_packed(tokenizer, fields):
    tokens = ids(6)
    expected = make_batch(
        tokenizer, [{"input_ids": tokens[:4]}, {"input_ids": tokens[4:]}], pack=True
    )
    same_tree(make_batch(tokenizer, [{"input_ids": tokens} | fields]), expected)


def test_packed_and_plain_records_share_a_batch_which_may_cut_them(tokenizer):
    packed = {"input_ids": [0, *ids(6)], "attention_mask": [0, *[1] * 6], "seq_lengths": [2, 3, 1]}
    batch = make_batch(tokenizer, [packed, {"input_ids": ids(3)}], length=4)
    assert batch.segments.tolist() == [[1, 1, 2, 2], [1, 1, 1, 0]]
    assert batch.targets.tolist() == [[0, 1, 0, 1], [0, 1, 1, 0]]


def test_an_over_long_packed_record_keeps_all_of_its_documents(tokenizer, tmp_path):
    tokens = ids(19)
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": tokens, "seq_lengths": [5, 4, 10]}))
    examples, notes = read_dataset(tmp_path / "a.jsonl", tokenizer, 9, VOCAB)
    assert [(each.tokens, each.lengths) for each in examples] == [
        (tokens[9:18], (9,)),
        (tokens[:9], (5, 4)),
    ]
    assert "packed again, with a document longer than 9 tokens and cut short" in next(iter(notes))


def test_runs_hash_a_plain_example_as_they_did_and_a_packed_one_by_its_documents():
    plain = Example([2, 5], [False, True])
    assert repr(plain) == "Example(tokens=[2, 5], targets=[False, True])"
    assert len({repr(plain._replace(lengths=each)) for each in [(), (2,), (1, 1)]}) == 3
