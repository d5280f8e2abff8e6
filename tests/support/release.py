"""Describes what a release promises: its public names, its flags and the demo's sampled tokens.

`python -m tests.support.release > tests/releases/COMMIT.json` records the checkout as a release.
That file then takes the place of the one before.
"""

import argparse
import dataclasses
import enum
import inspect
import json
import typing
from pathlib import Path

import jax

import jaxslide
from jaxslide.cli.main import build_parser

PROMPTS = [
    [{"role": "user", "content": "Tell me a story about Mira."}],
    "Once upon a time",
]
LIKE_GEMMAS = {"temperature": 2.0, "top_k": 64, "top_p": 0.95}
SAMPLERS = [
    {"temperature": 0.0},
    {"temperature": 0.0, "repetition_penalty": 1.5},
    {"temperature": 1.0},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 2.5, "top_p": 0.9},
    {"temperature": 3.0, "min_p": 0.02},
    LIKE_GEMMAS,
    {"temperature": 3.0, "top_k": 200, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.2},
]
NUM_TOKENS = 40  # which is past the demo's window


def recorded():
    (path,) = (Path(__file__).parents[1] / "releases").glob("*.json")
    return json.loads(path.read_text())


def tokens(sampler, seed):
    return recorded()["tokens"][json.dumps([sampler, seed])]


def seeds_of(sampler):
    return [0, 1, 2025] if sampler["temperature"] else [0]


def parameters(function):
    """Each parameter's name, kind and default. Those in a typed `**options` are keywords too.

    The default is None for a required parameter, and "optional" where it is not a plain value.
    """
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            found += [[name, "KEYWORD_ONLY", "optional"] for name in options.__annotations__]
        else:
            is_required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            is_plain = isinstance(parameter.default, int | float | str | tuple | None)
            default = repr(parameter.default) if is_plain else "optional"
            found.append([parameter.name, parameter.kind.name, None if is_required else default])
    return found


def signatures():
    """The parameters of every public function, constructor and method."""
    found = {}
    for name in jaxslide.__all__:
        value = getattr(jaxslide, name)
        if not inspect.isclass(value) or not issubclass(value, Exception | enum.Enum):
            found[name] = parameters(value)
        for member in vars(value) if inspect.isclass(value) else ():
            is_public = not member.startswith("_") or member == "__call__"
            if is_public and inspect.isroutine(method := getattr(value, member, None)):
                found[f"{name}.{member}"] = parameters(method)
    return found


def attributes():
    """What each public class offers to read, to compare with, or to catch it as."""
    found = {}
    for name in jaxslide.__all__:
        if not inspect.isclass(value := getattr(jaxslide, name)):
            continue
        names = [member for member in vars(value) if not member.startswith("_")]
        if dataclasses.is_dataclass(value):
            names += [field.name for field in dataclasses.fields(value)]
        if issubclass(value, enum.Enum):
            names = [f"{member.name} = {member.value}" for member in value]
        builtin = [base.__name__ for base in value.__mro__[:-1] if base.__module__ == "builtins"]
        found[name] = sorted({*names, *(f"is a {base}" for base in builtin)})
    return found


def flags():
    """How each command reads each of its arguments. Positional ones are known by their place."""
    parser = build_parser()
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, subparser in commands.choices.items():
        positional = [action for action in subparser._actions if not action.option_strings]
        for action in subparser._actions:
            for flag in action.option_strings or [f"argument {positional.index(action)}"]:
                found[f"{command} {flag}"] = {
                    "action": type(action).__name__,
                    "nargs": action.nargs,
                    "default": repr(action.default),
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                }
    return found


def sampled(model, tokenizer, sampler, seed, **options):
    return jaxslide.generate(
        model,
        [jaxslide.encode(tokenizer, prompt) for prompt in PROMPTS],
        max_new_tokens=NUM_TOKENS,
        sampler=jaxslide.Sampler(**sampler),
        key=jax.random.key(seed),
        stop_tokens=(),
        **options,
    )


def record():
    model, tokenizer = jaxslide.load("demo", dtype="float32"), jaxslide.load_tokenizer("demo")
    drawn = {
        json.dumps([sampler, seed]): sampled(model, tokenizer, sampler, seed).tokens.tolist()
        for sampler in SAMPLERS
        for seed in seeds_of(sampler)
    }
    parts = {"signatures": signatures(), "attributes": attributes(), "flags": flags()}
    blocks = []
    for part, entries in (parts | {"tokens": drawn}).items():
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f'"{part}": {{\n' + ",\n".join(lines) + "\n}")
    print("{" + ",\n".join(blocks) + "}")


if __name__ == "__main__":
    record()
