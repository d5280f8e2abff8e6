"""Records with images give the ids and pixels of the prompt that a reply would be generated for."""

import copy
import json

import numpy as np
import pytest

import jaxslide
from jaxslide import make_batch
from jaxslide.training.data.dataset import read_dataset
from tests.support import gemma4_text, pictures, tiny
from tests.support.chats import A, U
from tests.support.checks import same_tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CAT, DOG = pictures.A, pictures.B
PLACE = {"type": "image"}


def showing(*pictures):
    return U([*(PLACE | {"image": each} for each in pictures), {"type": "text", "text": "Who?"}])


def test_each_reply_follows_its_own_prompt(seeing, tokenizer):
    turns = [showing(CAT, DOG), A("Both."), U([PLACE | {"image": pictures.C}]), A("A fox.")]
    batch = make_batch(tokenizer, [{"messages": turns}, "Text"], model=seeing.model)
    assert tokenizer.decode(batch.tokens[0, batch.targets[0]]) == (
        "Both.<end_of_turn>A fox.<end_of_turn>"
    )
    for count in (1, 3):
        ids, pixels = jaxslide.encode_with_images(seeing.model, tokenizer, turns[:count])
        assert batch.tokens[0, : len(ids)].tolist() == ids
        assert batch.targets[0, len(ids) - 1 : len(ids) + 1].tolist() == [False, True]
    assert batch.images.shape == (2, 4, 3, 8, 8) and not batch.images[1].any()
    np.testing.assert_array_equal(batch.images[0, :3], pixels)


def test_forms_of_a_record_with_images(seeing, tokenizer, tmp_path):
    paths = [tmp_path / "cat.png", tmp_path / "dog.png"]
    CAT.save(paths[0])
    DOG.save(paths[1])
    reply = A("Both.")
    indexed = [PLACE | {"index": 1, "text": None}, PLACE | {"index": 0}, "Who?"]
    rendered = "<bos><start_of_turn>user\n<start_of_image><start_of_image>Who?<end_of_turn>\n"
    stored = [{"bytes": paths[0].read_bytes(), "path": "x"}, {"bytes": None, "path": str(paths[1])}]
    expected = make_batch(tokenizer, [{"messages": [showing(CAT, DOG), reply]}], model=seeing.model)
    for record in [
        {"messages": [U([PLACE, PLACE, "Who?"]), reply], "images": [CAT, DOG]},
        {"messages": [U(indexed), reply], "images": [DOG, CAT]},
        {"messages": [U("Who?"), reply], "images": paths, "image": None},
        {"messages": [showing(pictures.data_url(CAT), str(paths[1])), reply], "images": []},
        {
            "conversations": [{"from": "human", "value": "<image><image>\nWho?"}, reply],
            "image": stored,
        },
        {"prompt": "Who?", "completion": "Both.", "images": json.dumps(list(map(str, paths)))},
        {"prompt": rendered + "<start_of_turn>model\n", "completion": "Both.", "images": paths},
    ]:
        before = copy.deepcopy(record)
        same_tree(make_batch(tokenizer, [record], model=seeing.model), expected)
        assert repr(record.get("messages")) == repr(before.get("messages"))


def test_without_a_template_images_come_first_and_text_stays_text(seeing):
    tokenizer = tiny.tokenizer(None)
    record = {"prompt": "Who?", "completion": "<image_soft_token>", "image": CAT}
    with pytest.warns(UserWarning, match="1 with a field `x`"):
        batch = make_batch(tokenizer, [record | {"x": 1}], model=seeing.model)
    ids, _ = jaxslide.encode_with_images(seeing.model, tokenizer, "Who?", [CAT])
    assert batch.tokens[0, : batch.targets[0].argmax()].tolist() == ids
    assert (batch.tokens == tiny.SOFT).sum() == 4


def test_pairs_packing_and_cuts_keep_each_image_with_its_tokens(seeing, tokenizer):
    def batch_of(records, **options):
        return make_batch(tokenizer, records, model=seeing.model, **options)

    short, longer = ({"prompt": "?", "completion": "!", "images": x} for x in ([CAT], [DOG, CAT]))
    cat, dog = batch_of([short]).images[0, 0], batch_of([longer]).images[0, 0]
    same_tree(
        batch_of([short, longer], pack=True, length=128).images[0, :3], np.stack([dog, cat, cat])
    )
    pair = batch_of([{"prompt": "?", "chosen": "!", "rejected": "No", "image": CAT}])
    same_tree((pair.images, pair.rejected.images), (cat[None, None],) * 2)
    second = np.flatnonzero(batch_of([longer]).tokens[0] == tiny.SOFT)[4]
    for length, count in [(second + 3, 1), (second + 4, 2)]:
        cut = batch_of([longer], length=length)
        assert (cut.tokens == tiny.SOFT).sum() == 4 * count and cut.images.shape[1] == count


def test_a_run_knows_an_image_by_its_contents(seeing, tokenizer, tmp_path):
    def hashed(image, name):
        if name:
            image.save(tmp_path / name)
        record = {"prompt": "?", "completion": "!", "image": tmp_path / name if name else image}
        return repr(
            read_dataset([record], tokenizer, 64, tiny.SOFT, model=seeing.model).examples[0]
        )

    assert hashed(CAT, "a.png") == hashed(CAT, "b.png") != hashed(DOG, "a.png")
    assert hashed(CAT, None) == hashed(CAT.copy(), None) != hashed(DOG, None)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [showing("missing.png"), A("a")]}, "missing.png does not exist"),
        ({"messages": [showing("data:;base64,AAAA"), A("a")]}, "cannot be read as an image"),
        ({"messages": [showing(3), A("a")]}, "not a int"),
        ({"messages": [U("a"), A([PLACE]), U("b"), A("c")], "image": CAT}, "reply with an image"),
        ({"messages": [showing(CAT), A("a")], "image": DOG}, "places for 0 images"),
        ({"prompt": "<image> <image>", "completion": "a", "image": CAT}, "places for 2 images"),
        ({"prompt": "a", "completion": "b", "image": CAT, "images": [DOG]}, "both"),
        ({"prompt": "<bos>a", "completion": "b", "image": CAT}, "places for 0 images"),
        ({"input_ids": [2, 5], "image": CAT}, "beside `input_ids`"),
    ],
)
def test_a_bad_image_is_an_error_when_the_data_is_read(seeing, tokenizer, record, cause):
    with pytest.raises(ValueError, match=f"record 0: .*{cause}"):
        read_dataset([record], tokenizer, 64, tiny.VOCAB, model=seeing.model)


def test_a_model_that_cannot_see(model, tokenizer):
    records = [{"prompt": "a", "completion": "b", "image": CAT}]
    with pytest.raises(ValueError, match="vision=True"):
        make_batch(tokenizer, records, model=model)
    with pytest.raises(ValueError, match="only text"):
        make_batch(gemma4_text.tokenizer(), records, model=model)
