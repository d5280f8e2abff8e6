"""`EvalModel`: a model for lm-eval in the same process. It needs the `eval` extra."""

from typing import Any

import jax
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.decoding.score import score
from jaxslide.engine.engine import Engine, prepare_request, replies_in_order
from jaxslide.engine.json_options import (
    FIELDS,
    ReplyFields,
    changes_nothing,
    key_of,
    options_from,
    read_fields,
)
from jaxslide.engine.request import Request
from jaxslide.text.encoding import encode, render
from jaxslide.text.vocabulary import vocabulary_of


class EvalModel(TemplateLM):
    """A model for lm-eval that runs in this process. It needs the `eval` extra.

    Import it from `jaxslide.bench.evaluation`, and pass it to `lm_eval.simple_evaluate`, which
    calls its methods. As with lm-eval's own models, a context that does not fit the engine's
    `max_length` loses its start.

    Args:
        engine: Supplies the model, with its hooks and adapter, the tokenizer and the batch size.
        seed: The randomness of tasks that sample. Other tasks decode greedily.
    """

    def __init__(self, engine: Engine, *, seed: int = 0) -> None:
        super().__init__()
        self.engine = engine
        self._key = key_of(seed)

    @property
    def tokenizer(self) -> Tokenizer:
        """The engine's tokenizer."""
        return self.engine.tokenizer

    @property
    def eot_token_id(self) -> int:
        """The id that ends a text."""
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The id that comes before a text with no context, which is BOS."""
        return self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """The name under which lm-eval caches requests that use the chat template."""
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """The ids of a text, as `encode` gives them.

        Args:
            string: The text.
            add_special_tokens: False leaves out BOS.
            **_: lm-eval's other options, which have no effect.
        """
        ids = encode(self.tokenizer, string)
        return ids[1:] if add_special_tokens is False else ids

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """A conversation as the chat template writes it.

        Args:
            chat_history: The messages.
            add_generation_prompt: Has no effect, since the last message decides: an assistant's is
                left open to be continued, and any other is followed by the start of a reply.
        """
        return render(vocabulary_of(self.tokenizer), chat_history).text

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [(self._fitted(before, len(after) - 1), after) for _, before, after in requests]
        by_length = sorted(range(len(pairs)), key=lambda row: sum(map(len, pairs[row])))
        results, size = {}, self.engine.batch_size
        for first in tqdm(range(0, len(pairs), size), "Scoring", disable=disable_tqdm):
            rows = by_length[first : first + size]
            contexts, continuations = zip(*(pairs[row] for row in rows), strict=True)
            scores = jax.device_get(score(self.engine.model, contexts, continuations, details=True))
            for i, row in enumerate(rows):
                is_greedy = scores.is_greedy[i, : len(continuations[i])].all()
                results[row] = float(scores.logprobs[i].sum()), bool(is_greedy)
        return [results[row] for row in range(len(pairs))]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """The log-probability of each whole text, scored in windows of the engine's `max_length`.

        Args:
            requests: lm-eval's requests, each with one text.
            disable_tqdm: Show no progress bar.
        """

        def total(text: str) -> float:
            ids, length = self.tok_encode(text), self.engine.max_length
            windows = get_rolling_token_windows(ids, self.prefix_token_id, length, context_len=1)
            pairs = [(None, *make_disjoint_window(window)) for window in windows]
            return sum(logprob for logprob, _ in self._loglikelihood_tokens(pairs, True))

        return [total(each.args[0]) for each in tqdm(requests, "Scoring", disable=disable_tqdm)]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """The text that the engine generates for each request.

        Args:
            requests: lm-eval's requests, each with a context and the task's options.
            disable_tqdm: Show no progress bar.
        """
        prepared = (self._request(row, *each.args) for row, each in enumerate(requests))
        texts = []
        for reply in tqdm(
            replies_in_order(self.engine, prepared), total=len(requests), disable=disable_tqdm
        ):
            if reply.error:
                raise ValueError(reply.error)
            texts.append(reply.text)
        return texts

    def _request(self, row: int, context: str, task_options: dict[str, Any]) -> Request:
        given = dict(normalize_gen_kwargs(task_options))
        if given.pop("do_sample"):
            given.setdefault("temperature", 1.0)
        given["stop"] = [text for text in given.pop("until") if text]
        given["max_tokens"] = given.pop("max_gen_toks")
        others = {name: value for name, value in given.items() if name not in FIELDS}
        if unknown := [name for name, value in others.items() if not changes_nothing(name, value)]:
            raise ValueError(f"The task generates with {', '.join(unknown)}, which jaxslide lacks.")
        options = options_from(read_fields(ReplyFields, given), {"key": self._key, "row": row})
        ids = self._fitted(self.tok_encode(context), options.max_new_tokens)
        return prepare_request(self.engine, ids, (), options)

    def _fitted(self, context: list[int], room: int) -> list[int]:
        if room >= self.engine.max_length:
            raise ValueError(f"The task needs {room} new tokens. Raise the engine's max_length.")
        return context[room - self.engine.max_length :]
