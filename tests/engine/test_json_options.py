from types import SimpleNamespace

import pytest

from jaxslide import Grammar, Sampler
from jaxslide.engine.json_options import ReplyFields, options_from, read_fields
from jaxslide.model.sampler import is_random
from tests.support import stand_ins
from tests.support.engines import engine_of


def options(**fields):
    return options_from(read_fields(ReplyFields, fields), {"sampler": Sampler(top_k=20)})


def test_a_top_p_of_0_is_greedy():
    assert is_random(options(top_p=0.1, temperature=0.7).sampler)
    greedy = options(top_p=0, temperature=0.7, presence_penalty=1).sampler
    assert not is_random(greedy) and greedy.presence_penalty == 1
    with pytest.raises(ValueError, match="temperature must be"):
        options(top_p=0, temperature=-1)


def test_a_json_schema_with_only_a_name_allows_any_object():
    pytest.importorskip("llguidance")
    named = {"type": "json_schema", "json_schema": {"name": "any", "strict": False}}
    assert options(response_format=named).grammar == Grammar.json({"type": "object"})
    with pytest.raises(ValueError, match='goes under "schema"'):
        options(response_format={"type": "json_schema", "json_schema": {"type": "integer"}})


def test_a_task_of_lm_eval_may_spell_out_what_changes_nothing(model, tokenizer, monkeypatch):
    pytest.importorskip("lm_eval")
    from jaxslide.bench.evaluation import EvalModel

    stand_ins.install(monkeypatch)
    evaluated = EvalModel(engine_of(model, tokenizer))

    def texts(**task):
        request = SimpleNamespace(args=("Once", {"max_gen_toks": 4, **task}))
        return evaluated.generate_until([request], disable_tqdm=True)

    assert texts(num_beams=1, top_p=0, length_penalty=1.0) == texts() != [""]
    with pytest.raises(ValueError, match="generates with num_beams"):
        texts(num_beams=4)
