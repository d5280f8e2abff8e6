"""How a model writes a tool call, as patterns that find one in a reply.

Gemma 4 and FunctionGemma write a call between markers, with each string between two more:

    [start_of_call]call:get_weather{city:[quote]Oslo[quote],days:2}[end_of_call]

Any other model writes JSON, with whatever its template puts around that:

    {"name": "get_weather", "parameters": {"city": "Oslo", "days": 2}}
"""

import dataclasses
import functools
import json
from collections.abc import Sequence

import regex  # unlike `re`, it says whether more text could complete a match

from jaxslide.text.vocabulary import Vocabulary

SPACE = r"[ \t\r\n]"
"""What JSON takes for white space, as a pattern."""

_SOME_SPACE = f"{SPACE}{{0,80}}+"  # without a bound, a search would take quadratic time
_JSON_LITERAL = regex.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", regex.ASCII)
_NAME = regex.compile(r'[^\s{}\[\],<"\\\x00-\x1f]+')
# This takes the place of a real marker's first character, so that text cannot spell one. It is a
# lone surrogate, which decoded text never has.
_REAL = "\ud800"


class MarkedSyntax:
    """Calls between the markers of a chat format.

    Attributes:
        markers: How to write each marker's token in the text that the patterns are for.
        head: Matches a call up to its arguments.
        call: Matches a whole call.
        after_call: Matches what belongs to a call that it follows.
        line_break: What the patterns take to be before the answer, and after each call.
    """

    line_break = ""

    def __init__(self, vocabulary: Vocabulary) -> None:
        spellings = vocabulary.chat_format.tools.in_replies
        # A marker for which there is no token can only be spelled.
        written = [_REAL + each[1:] if each in vocabulary.controls else each for each in spellings]
        self.markers = {
            vocabulary.controls[spelling]: marker
            for spelling, marker in zip(spellings, written, strict=True)
            if spelling in vocabulary.controls
        }
        self._spellings = dict(zip(written, spellings, strict=True))
        self._quote = written[-1]

        start, end, quote = map(regex.escape, written)
        first_characters = f"<{_REAL}"
        ordinary = f"[^{first_characters}]++"
        string = rf"{quote}(?:{ordinary}|(?!{quote}).)*+{quote}"
        head = rf"{start}\s*call:\s*(?P<name>[^\s{{{first_characters}]+)\s*"
        arguments = rf"\{{(?:{ordinary}|{string}|(?!{start}|{end}).)*+"
        bare_word = r"[^\s{}\[\],:][^{}\[\],:]*"
        self.head = _compile(rf"{head}(?=\{{)")
        self.call = _compile(rf"{head}(?P<arguments>{arguments}){end}")
        self.after_call = _compile("")
        self._word = _compile(rf"(?P<word>{string}|{bare_word})(?P<colon>\s*:)?")

    def as_json(self, arguments: str) -> str:
        """The punctuation between keys and values is JSON's already."""
        return self._word.sub(self._word_as_json, arguments)

    def start_of_json(self, unfinished: str) -> str:
        """How the JSON of valid arguments that begin like this will begin, or "" if not known."""
        if unfinished.count(self._quote) % 2:
            before, _, string = unfinished.rpartition(self._quote)
            return self.as_json(before) + self._json_string(string).removesuffix('"')
        return self.as_json(unfinished) if unfinished.endswith((*"{}[],:", self._quote)) else ""

    def _word_as_json(self, match: regex.Match[str]) -> str:
        word = match["word"].strip(" \t\r\n")
        colon = match["colon"] or ""
        if not colon and word == "None":  # how FunctionGemma's template writes a null
            return "null"
        if not colon and _JSON_LITERAL.fullmatch(word):
            return word
        return self._json_string(word.removeprefix(self._quote).removesuffix(self._quote)) + colon

    def _json_string(self, text: str) -> str:
        for marker, spelling in self._spellings.items():
            text = text.replace(marker, spelling)
        return json.dumps(text, ensure_ascii=False)


@dataclasses.dataclass(frozen=True)
class JsonForm:
    """How a template writes a call in JSON: `start`, an object with "name" and `key`, and `end`."""

    start: str
    key: str
    end: str


class JsonSyntax:
    """Calls in JSON, with the attributes of `MarkedSyntax`.

    Nothing but its shape tells such a call from an answer. So it has to name one of the tools, and
    to begin a line or follow another call. A code fence or a list around calls belongs to them.
    """

    line_break = "\n"

    def __init__(self, form: JsonForm, names: Sequence[str]) -> None:
        self.form = form
        self.markers: dict[int, str] = {}
        start, end = (_with_any_space(text) for text in (form.start, form.end))
        any_name = "|".join(map(regex.escape, names))
        _ = _SOME_SPACE
        on_a_new_line = rf"\n{_}(?:```\w{{0,20}}+{_})?(?:\[{_})?"
        wrapper = f"(?:{on_a_new_line}|{_}{start})" if start else on_a_new_line
        name = rf'\{{{_}"name"{_}:{_}"(?P<name>{any_name})"'
        head = rf'{wrapper}{name}{_},{_}"(?:parameters|arguments|{form.key})"{_}:{_}'
        arguments = r'(?P<arguments>\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+"|(?&arguments))*+\})'
        self.head = _compile(rf"{head}(?=\{{)")
        self.call = _compile(rf"{head}{arguments}{_}\}}")
        self.after_call = _compile(rf"{_}(?:{end})?(?:[,\]]{_})?(?:```(?!\w){_})?")

    def as_json(self, arguments: str) -> str:
        return arguments

    def start_of_json(self, unfinished: str) -> str:
        return unfinished


Syntax = MarkedSyntax | JsonSyntax


def syntax_for(vocabulary: Vocabulary, names: Sequence[str]) -> Syntax:
    """How the model will write calls to the tools with these names. Raises if that is unreadable.

    Without any names, a prompt may still have tools that its author rendered.
    """
    for name in names:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"A call to the tool {name!r:.60} could not be read. Give it a name without "
                "spaces, quotes, commas or brackets."
            )
    return _syntax(vocabulary, tuple(names))


@functools.lru_cache(maxsize=16)
def _syntax(vocabulary: Vocabulary, names: tuple[str, ...]) -> Syntax:
    if not names:
        return MarkedSyntax(vocabulary)
    sample = vocabulary.template.sample_call
    if f"{vocabulary.chat_format.tools.start_of_call}call:f{{" in sample:
        return _syntax(vocabulary, ())
    if call := regex.search(r'\{\s*"name":\s*"f",\s*"(\w+)":\s*\{\s*"a":\s*1\s*\}\s*\}', sample):
        form = JsonForm(sample[: call.start()].lstrip(), call[1], sample[call.end() :].rstrip())
        return JsonSyntax(form, names)
    written = f"writes a call as {sample!r:.80}" if sample else "writes no calls"
    raise ValueError(
        f"The chat template takes tools, but {written}, so jaxslide could not read the model's. "
        'For Gemma 3, use load_tokenizer(..., chat_template="gemma3") or --chat-template gemma3. '
        "To read them yourself, give `complete` the ids from `encode`."
    )


def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL | regex.ASCII)


def _with_any_space(text: str) -> str:
    return "".join(f"{regex.escape(word)}{_SOME_SPACE}" for word in text.split())
