"""`Grammar`: the form that a reply must have. llguidance works out which tokens keep to it."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxslide.core.checks import check_count
from jaxslide.core.limits import MAX_GRAMMAR_CHARACTERS
from jaxslide.decoding.constraints import Constraint
from jaxslide.text.values import check_json, from_json, to_plain
from jaxslide.text.vocabulary import Vocabulary, check_text

# Otherwise llguidance tokenizes fixed text itself, and would make a control token of "<eos>".
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclasses.dataclass(frozen=True)
class Grammar:
    """The form of a reply, for `grammar=`. Make one with `json`, `regex` or `choice`.

    Attributes:
        lark: The grammar in llguidance's Lark syntax.
    """

    lark: str = dataclasses.field(repr=False)

    @classmethod
    def json(cls, schema: Any = None) -> "Grammar":
        """JSON that fits a schema, on one line and spaced as by `json.dumps`.

        Args:
            schema: A JSON schema as a dict or as text, or a Pydantic model. None allows any object.
        """
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        schema = {"type": "object"} if schema is None else from_json(schema, "The schema")
        if not isinstance(schema, Mapping):
            raise ValueError(f'A schema is like {{"type": "integer"}}, not {schema!r:.60}.')
        if "x-guidance" in schema:
            raise ValueError("The schema has x-guidance, which could loosen it. Remove that.")
        styled = check_json(to_plain(schema), "The schema") | {"x-guidance": _JSON_STYLE}
        return cls._checked(f"%json {json.dumps(styled)}", "JSON schema")

    @classmethod
    def regex(cls, pattern: str) -> "Grammar":
        """Text that matches a regular expression from its start to its end.

        Args:
            pattern: The expression. It can have no look-arounds or back-references.
        """
        if not isinstance(pattern, str) or not pattern:
            raise ValueError(f"The pattern must be a non-empty string, not {pattern!r:.60}.")
        return cls._checked(f"/{_llguidance().regex_to_lark(check_text(pattern), 'd')}/", "pattern")

    @classmethod
    def choice(cls, options: Iterable[str]) -> "Grammar":
        """Exactly one of several texts.

        Args:
            options: The texts. None of them may be empty.
        """
        is_list = isinstance(options, Iterable) and not isinstance(options, str)
        given = list(options) if is_list else []
        if not given or not all(isinstance(each, str) and each for each in given):
            raise ValueError(f"choice takes a list of non-empty strings, not {options!r:.60}.")
        escaped = ["".join(map(_escaped, check_text(each))) for each in given]
        return cls._checked(f"/{'|'.join(escaped)}/", "choice")

    @classmethod
    def _checked(cls, rule: str, kind: str) -> "Grammar":
        check_count(f"The length of the {kind}", len(rule), 1, MAX_GRAMMAR_CHARACTERS)
        lark = f"{_OPTIONS}start: {rule}\n"
        # A warning says that a part is ignored, so a reply might not match.
        _, problems = _llguidance().LLMatcher.validate_grammar_with_warnings(lark)
        if problems:
            raise ValueError(
                f"This {kind} is not supported: {_cause(problems[0])}. Change or remove that part."
            )
        return cls(lark)


def _escaped(character: str) -> str:
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


def _cause(message: str) -> str:
    """llguidance's message on one line, without its excerpts of a grammar that nobody wrote."""
    lines = [line for line in message.splitlines() if line[:1].strip()]
    cause = " ".join(lines[:2]).replace("error: ", "")
    cause = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: |\. Enable .*", "", cause)
    return cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}"


class Matcher(Constraint):
    """Follows one reply through a grammar. A stop token is allowed only where the text is whole."""

    def __init__(
        self, grammar: Grammar, vocabulary: Vocabulary, stop_tokens: Sequence[int], vocab_size: int
    ) -> None:
        super().__init__()
        tokenizer = _tokenizer(vocabulary, vocab_size)
        self._matcher = _llguidance().LLMatcher(tokenizer, grammar.lark, log_level=0)
        if self.error:
            raise ValueError(f"The grammar cannot be used: {self.error}")
        num_bits = 8 * len(self._matcher.compute_bitmask())
        self._stops = _bits(stop_tokens, num_bits)
        self._text = ~(self._stops | _bits(vocabulary.controls.values(), num_bits))
        self._stop_tokens = stop_tokens

    @property
    def error(self) -> str:
        """Why llguidance gave up, if it did."""
        return _cause(self._matcher.get_error())

    def take(self, tokens: list[int]) -> None:
        if tokens:
            self._matcher.consume_tokens(tokens)

    def masks(self, guesses: list[int]) -> list[UInt8[np.ndarray, " bytes"]]:
        masks = [self._mask()]
        for token in guesses:
            is_allowed = 0 <= token < 8 * len(masks[-1]) and masks[-1][token // 8] >> token % 8 & 1
            if not is_allowed or token in self._stop_tokens:
                break
            self._matcher.consume_token(token)
            masks.append(self._mask())
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        return masks

    def _mask(self) -> UInt8[np.ndarray, " bytes"]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8) & self._text
        return mask | self._stops if self._matcher.is_accepting() else mask


def _bits(ids: Iterable[int], size: int) -> UInt8[np.ndarray, " bytes"]:
    is_set = np.zeros(size, bool)
    is_set[list(ids)] = True
    return np.packbits(is_set, bitorder="little")


@functools.lru_cache(maxsize=2)
def _tokenizer(vocabulary: Vocabulary, vocab_size: int) -> Any:
    """This takes some seconds for Gemma's vocabulary."""
    any_control = min(vocabulary.controls.values())  # `Matcher` has its own stop tokens
    size = max(vocab_size, vocabulary.size)
    return _llguidance().LLTokenizer(vocabulary.to_json(), n_vocab=size, eos_token=any_control)


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ValueError(
            "A grammar needs llguidance. Install jaxslide with its `grammar` extra, or run "
            "`pip install llguidance`."
        ) from None
    return llguidance
