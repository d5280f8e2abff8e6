"""`TextSettings`: what the keywords of the text functions become."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypedDict

import numpy as np
from jaxtyping import Float

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.checks import check_count, check_one_for_each_row
from jaxslide.core.limits import MAX_ROWS
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.settings import (
    Keys,
    Processes,
    Samplers,
    Settings,
    StopTokens,
    TokenLimits,
    default_stop_tokens,
    is_list,
    stop_tokens_for_rows,
)
from jaxslide.model.gemma import Gemma
from jaxslide.model.sampler import OPTIONS, Sampler, overridden
from jaxslide.text.detokenizer import check_stop_strings
from jaxslide.text.encoding import Pictures, encode_with_images
from jaxslide.text.grammar import Grammar, Matcher
from jaxslide.text.messages import TextPrompt
from jaxslide.text.rendering import read_template_arguments
from jaxslide.text.tools import Tools, read_tools
from jaxslide.text.vocabulary import Vocabulary

Grammars = Grammar | None | Sequence[Grammar | None]
"""One grammar for all prompts, or one for each."""
_HINTS = {
    **dict.fromkeys(OPTIONS, " Sampling settings go in sampler=Sampler(...)."),
    "cache": " A Chat and an Engine keep their own caches; `complete` and `stream` take yours.",
}


class Options(TypedDict, total=False):
    """The keywords that `complete` describes, so that editors and type checkers know them."""

    stop: str | Sequence[str]
    max_new_tokens: TokenLimits
    sampler: Samplers
    key: Keys
    stop_tokens: StopTokens
    draft: Draft | None
    quantize_cache: str | None
    min_new_tokens: TokenLimits
    top_logprobs: TokenLimits
    process: Processes
    grammar: Grammars
    pan_and_scan: bool
    tools: Tools | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    """`Settings`, with those that concern only text. `complete` describes most fields.

    Attributes:
        may_call: Whether the reply may call a tool.
    """

    stop: str | Sequence[str] = ()
    grammar: Grammars = None
    pan_and_scan: bool = False
    tools: Tools | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    may_call: bool = True

    PER_ROW: ClassVar = (*Settings.PER_ROW, "grammar")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stop", check_stop_strings(self.stop))
        object.__setattr__(self, "tools", read_tools(self.tools))
        arguments = read_template_arguments(self.chat_template_kwargs)
        object.__setattr__(self, "chat_template_kwargs", arguments)

    def with_options(self, options: Options) -> Self:
        """These settings, overridden by a caller's keywords."""
        known = list(Options.__annotations__)
        for name in options:
            if name not in known:
                hint = _HINTS.get(name, "")
                raise TypeError(f"Unknown option {name!r}; there are {', '.join(known)}.{hint}")
        return dataclasses.replace(self, **options)

    def encode(
        self, model: Gemma, tokenizer: Tokenizer, prompt: TextPrompt, images: Pictures
    ) -> tuple[list[int], Float[np.ndarray, "images 3 size size"] | None]:
        """`encode_with_images`, with the settings that shape a prompt."""
        return encode_with_images(
            model,
            tokenizer,
            prompt,
            images,
            pan_and_scan=self.pan_and_scan,
            tools=self.tools,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def for_replies(
        self, model: Gemma, vocabulary: Vocabulary, is_turn: Sequence[bool]
    ) -> tuple[Self, list[list[str]]]:
        """Settings for one batch of replies, with a fresh matcher for each row that has a grammar.

        Also returns each row's stop strings. A row with a grammar has none: they could cut it.
        """
        settings, strings = self._ending_turns(model, vocabulary, is_turn)
        start = vocabulary.controls.get(vocabulary.chat_format.tools.start_of_call)
        if not self.may_call and start is not None:
            assert isinstance(self.sampler, Sampler)
            sampler = overridden(self.sampler, {"logit_bias": {start: -math.inf}})
            settings = dataclasses.replace(settings, sampler=sampler)
        grammars = self._grammars(len(is_turn))
        if not any(grammars):
            return settings, strings
        if self.stop:
            raise ValueError("stop could cut a grammar's text short. Give only one of the two.")
        if self.tools:
            raise ValueError(
                "A grammar (response_format) leaves the model no way to call one of the tools. "
                "Give only one of the two: first the tools, and the grammar for the last reply."
            )
        matchers: list[Matcher | None] = [None] * len(grammars)
        all_stops = stop_tokens_for_rows(settings.stop_tokens, model, len(grammars)).tolist()
        for row, grammar in enumerate(grammars):
            if grammar is None:
                continue
            if not (stops := [token for token in all_stops[row] if token >= 0]):
                raise ValueError("A grammar needs a stop token to end with. Give stop_tokens=.")
            matchers[row] = Matcher(grammar, vocabulary, stops, model.config.vocab_size)
            strings[row] = []
        return dataclasses.replace(settings, constraints=matchers), strings

    def _grammars(self, batch_size: int) -> list[Grammar | None]:
        given: Any = self.grammar
        grammars = list(given) if is_list(given) else [given] * batch_size
        for each in grammars:
            if not isinstance(each, Grammar | None):
                raise ValueError(
                    f"grammar must come from Grammar.json, .regex or .choice, not be {each!r:.60}."
                )
        check_one_for_each_row("grammar", len(grammars), batch_size)
        return grammars

    def _ending_turns(
        self, model: Gemma, vocabulary: Vocabulary, is_turn: Sequence[bool]
    ) -> tuple[Self, list[list[str]]]:
        """Settings that stop each row that is a turn at its end, and each row's stop strings.

        A checkpoint's list of stop tokens often lacks the tokenizer's. A caller's list is final.
        """
        if self.stop_tokens is not None:
            return self, [list(self.stop) for _ in is_turn]

        def with_those_in_the_model(tokens: list[int], more: Iterable[int | None]) -> list[int]:
            known = [each for each in more if each is not None and each < model.config.vocab_size]
            return list(dict.fromkeys(tokens + known))

        # A model that was trained from random weights lists none.
        for_text = default_stop_tokens(model) or with_those_in_the_model(
            [], [vocabulary.end_of_text]
        )
        for_turns = with_those_in_the_model(for_text, vocabulary.stop_tokens)
        tokens = [for_turns if turn else for_text for turn in is_turn]
        strings = [[*self.stop, *(vocabulary.stop_strings if turn else ())] for turn in is_turn]
        return dataclasses.replace(self, stop_tokens=tokens), strings


def check_prompts(prompts: Sequence[Any], function: str) -> int:
    """How many prompts there are, in what must be a list of them."""
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise ValueError(f"{function} takes a list of prompts. For one prompt, pass [prompt].")
    return check_count("The number of prompts", len(prompts), 0, MAX_ROWS)
