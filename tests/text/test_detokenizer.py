from hypothesis import given
from hypothesis import strategies as st

from jaxslide.text.detokenizer import Detokenizer
from jaxslide.text.vocabulary import vocabulary_of
from tests.support.tiny import VOCAB


@given(st.data())
def test_pieces_join_to_the_one_shot_text(tokenizer, data):
    emoji = tokenizer.encode("😀", add_special_tokens=False)
    runs = st.lists(st.integers(0, VOCAB + 3), max_size=3) | st.just(emoji) | st.just([69, 70])
    groups = data.draw(st.lists(runs, max_size=10))
    stop = data.draw(st.sampled_from([[], ["ab"], ["ba"], ["abab"], ["😀a"]]))
    detokenizer = Detokenizer(vocabulary_of(tokenizer), stop)
    text = "".join(map(detokenizer.add, groups)) + detokenizer.add([], final=True)
    whole = tokenizer.decode([t for group in groups for t in group], skip_special_tokens=True)
    assert text == (whole.split(stop[0])[0] if stop else whole)
