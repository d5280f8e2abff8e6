"""`Grammar`: the form that a reply must have, checked and written for llguidance."""

import dataclasses
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from jaxslide.core.checks import check_count
from jaxslide.core.limits import (
    MAX_GRAMMAR_BYTES,
    MAX_GRAMMAR_CHARACTERS,
    MAX_GRAMMAR_SECONDS,
)
from jaxslide.text import grammar_trial
from jaxslide.text.json_schemas import enforceable_schema, objects_in, subschemas
from jaxslide.text.values import from_json
from jaxslide.text.vocabulary import check_text

# Otherwise llguidance tokenizes fixed text itself, and would turn any that spells a control
# token into that token.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# What llguidance's message says when it is about a keyword.
_SIGNS = {"oneOf": "oneOf", "pattern": "regex", "patternProperties": "patternProperties"}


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
        schema = enforceable_schema(dict(schema))
        try:
            grammar = cls._checked(_json_rule(schema), "JSON schema")
        except ValueError as error:
            raise ValueError(f"{error}{_suspects(schema, str(error))}") from None
        objects = [each for _, each in objects_in(schema)]
        # A random reply may never reach a nested object, so those that can get stuck are tried too.
        if outlines := _outlines(objects):
            in_turn = {"type": "array", "prefixItems": outlines, "minItems": len(outlines)}
            cls._checked(_json_rule(in_turn | {"items": False}), "JSON schema")
        return grammar

    @classmethod
    def regex(cls, pattern: str) -> "Grammar":
        """Text that matches a regular expression from its start to its end.

        Args:
            pattern: The expression. It can have no look-arounds or back-references.
        """
        if not isinstance(pattern, str) or not pattern:
            raise ValueError(f"The pattern must be a non-empty string, not {pattern!r:.60}.")
        return cls._checked(
            f"/{import_llguidance().regex_to_lark(check_text(pattern), 'd')}/", "pattern"
        )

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
        return cls._checked(f"/{'|'.join(escaped)}/", "choice", needs_trial=False)

    @classmethod
    def _checked(cls, rule: str, kind: str, needs_trial: bool = True) -> "Grammar":
        check_count(f"The length of the {kind}", len(rule), 1, MAX_GRAMMAR_CHARACTERS)
        lark = f"{_OPTIONS}start: {rule}\n"
        import_llguidance()  # raises if it is missing, before another process fails to import it
        if needs_trial:
            problem = _problem_in_subprocess(lark)
        else:
            problem = grammar_trial.problem_of(lark, num_bytes=0, seconds=0)
        if cause := cause_of(problem):
            raise ValueError(f"This {kind} is not supported: {cause}. Change or remove that part.")
        return cls(lark)


@functools.lru_cache(maxsize=64)
def _problem_in_subprocess(lark: str) -> str:
    """What a trial in a process of its own finds wrong with the grammar, if anything."""
    arguments = {
        "lark": lark,
        "num_bytes": 30_000 if "patternProperties" in lark else 500,
        "max_seconds": MAX_GRAMMAR_SECONDS,
        "max_bytes": MAX_GRAMMAR_BYTES,
        "path": list(map(str, sys.path)),
    }
    too_much = (
        f"building it takes over {MAX_GRAMMAR_SECONDS} seconds or {MAX_GRAMMAR_BYTES >> 30} GiB, "
        "as with very many properties, patterns or multipleOf"
    )
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-S", grammar_trial.__file__],
            input=json.dumps(arguments).encode(),
            capture_output=True,
            timeout=5 * MAX_GRAMMAR_SECONDS,  # the machine may be busy
        )
    except subprocess.TimeoutExpired:  # raised, so that it is not remembered
        raise ValueError(f"This grammar is not supported: {too_much}. Simplify it.") from None
    if trial.returncode < 0:  # it was killed at one of its limits
        return too_much
    if trial.returncode > 0:
        raise RuntimeError(f"A grammar could not be tried: {trial.stderr.decode(errors='replace')}")
    return json.loads(trial.stdout)


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _suspects(schema: dict[str, Any], problem: str) -> str:
    """A sentence that says where the schema has the keywords that `problem` is about."""
    keywords = {keyword for keyword, sign in _SIGNS.items() if sign in problem}
    paths = [path for path, each in subschemas(schema) if keywords & each.keys()]
    return f" Look at {repr(paths)[1:-1]:.400}." if paths else ""


def _outlines(objects: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The objects that allow only given names and patterns, with 0 in place of every value."""
    outlines = []
    for each in objects:
        names = each.get("properties")
        patterns = each.get("patternProperties")
        is_closed = each.get("additionalProperties") is False
        if is_closed and isinstance(names, dict) and isinstance(patterns, dict):
            outline = {
                "properties": {name: {"const": 0} for name in names},
                "patternProperties": {
                    pattern: {"const": 0} if schema else schema  # false stays false
                    for pattern, schema in patterns.items()
                },
                "required": list(names),
            }
            outlines.append({"type": "object", "additionalProperties": False, **outline})
    return outlines


def _escaped(character: str) -> str:
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


def cause_of(message: str) -> str:
    """llguidance's message on one line, without its excerpts of a grammar that nobody wrote."""
    lines = [line for line in message.splitlines() if line[:1].strip()]
    cause = " ".join(lines[:2]).replace("error: ", "")
    cause = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: |\. Enable .*", "", cause)
    return cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}"


def import_llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ValueError(
            "A grammar needs llguidance. Install jaxslide with its `grammar` extra, or run "
            "`pip install llguidance`."
        ) from None
    return llguidance
