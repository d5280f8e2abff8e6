"""Writes docs/reference/ from the docstrings and the command line's parser.

Run `python scripts/write_reference.py` after changing either. griffe reads the source and imports
nothing, so types appear as they are written, whichever libraries and versions are installed.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

from jaxslide.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTE = "<!-- Written by scripts/write_reference.py. Edit the docstrings and the parser instead. -->"
# The public names, in the order of the index.
TOPICS = {
    "Loading and saving": "load load_cache load_draft load_tokenizer save save_cache",
    "Text and conversations": "Chat complete encode encode_with_images Engine Grammar Reply stream",
    "Generating and scoring ids": "FinishReason generate Generation LookupDraft ModelDraft score",
    "The model and its cache": "activations Gemma KVCache Sampler",
    "Training": (
        "Batch distill_loss dpo_loss finetune load_state loss make_batch save_state train_step "
        "TrainState"
    ),
    "Evaluation": "EvalModel",
    "Configuration and errors": "CacheError CheckpointError Config",
}
LISTS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}
WIDTH = 88
# Signatures name these, but only jaxslide makes them and looks inside them.
INTERNAL = {"Assistant", "Destination", "Hook", "KV", "Request", "SourceSettings", "Vision"}
API_INTRODUCTION = """\
Every name here is imported from `jaxslide`, except `EvalModel`, which is in
`jaxslide.bench.evaluation`. A type such as `Int[Array, "batch time"]` is jaxtyping's way to write
an array of integers with those two axes. jaxslide's own are explained under [Types](#types).

Models, caches, samplers, drafts, batches, training states and `Generation` are immutable pytrees.
Besides the methods below, each has Flax's `replace(field=value)`, which returns a changed copy."""

# Reading the source


class KeepStrings(griffe.Extension):
    """Keeps griffe from reading the shape in `Int[Array, "batch"]` as a forward reference."""

    def on_module_instance(self, *, mod: griffe.Module, **_: object) -> None:
        mod.set_member("annotations", griffe.Alias("annotations", "__future__.annotations"))


PACKAGE = griffe.load(
    "jaxslide", search_paths=[ROOT], extensions=griffe.load_extensions(KeepStrings)
)


def find(name: str, scope: griffe.Object) -> griffe.Object | None:
    """What a name, which may have dots, means in `scope`. None unless it is jaxslide's."""
    first, dot, rest = name.partition(".")
    try:
        found = PACKAGE.modules_collection[scope.resolve(first) + dot + rest]
        return found.final_target if found.is_alias else found
    except (KeyError, griffe.GriffeError):
        return None


def by_topic() -> dict[str, list[griffe.Object]]:
    def exported(name: str) -> griffe.Object:
        return find(name, PACKAGE["bench.evaluation" if name == "EvalModel" else "_api"])

    return {title: list(map(exported, names.split())) for title, names in TOPICS.items()}


def public() -> list[griffe.Object]:
    found = [each for topic in by_topic().values() for each in topic]
    return sorted(found, key=lambda each: each.name.lower())


def members(owner: griffe.Object) -> list[griffe.Object]:
    """The public methods and properties of a class. Only jaxslide calls those of a draft."""
    if not owner.is_class or owner.name.endswith("Draft"):
        return []
    found = [
        each
        for each in owner.members.values()
        if each.is_function or "property" in each.labels
        if each.name == "__call__" or not each.name.startswith("_")
    ]
    return sorted(found, key=lambda each: each.lineno)


def title(item: griffe.Object) -> str:
    return f"{item.parent.name}.{item.name}" if item.parent.is_class else item.name


def parameters(item: griffe.Object) -> list[griffe.Parameter]:
    """Those of a function, or of a class's constructor."""
    if item.is_function:
        return [each for each in item.parameters if each.name not in ("self", "cls")]
    if not item.is_class:
        return []
    if "__init__" in item.members:  # which griffe adds to a standard dataclass
        return parameters(item["__init__"])
    fields = [
        as_parameter(each)
        for each in item.attributes.values()
        if each.annotation and "instance-attribute" in each.labels and each.name[0] != "_"
    ]
    return sorted(fields, key=is_keyword_only)


def as_parameter(field: griffe.Attribute) -> griffe.Parameter:
    """A field of a pytree, a named tuple or a TypedDict."""
    default = field.value
    options = dict(field.parent.keywords)
    if isinstance(default, griffe.ExprCall) and str(default.function).endswith("field"):
        for argument in default.arguments:
            if isinstance(argument, griffe.ExprKeyword):
                options[argument.name] = argument.value
            else:  # as in `_field(default, ...)`
                options.setdefault("default", argument)
        factory = options.get("default_factory")
        default = f"{factory}()" if factory else options.get("default")
    kind = "keyword-only" if options.get("kw_only") == "True" else "positional or keyword"
    return griffe.Parameter(
        field.name, annotation=field.annotation, kind=griffe.ParameterKind(kind), default=default
    )


def is_keyword_only(parameter: griffe.Parameter) -> bool:
    return parameter.kind is griffe.ParameterKind.keyword_only


def types_in(item: griffe.Object) -> list[griffe.Object]:
    """jaxslide's own types that a signature or an alias names."""
    written = [each.annotation for each in parameters(item)]
    if not item.is_class:
        written += [item.annotation, getattr(item, "value", None)]  # a function's is its result's
    names = re.findall(r"(?<![\w.])[A-Z]\w*", " ".join(map(str, written)))
    scopes = [item, *item.mro()] if item.is_class else [item]  # a base may be in another module
    found = (find(name, scope.module) for name in sorted(set(names)) for scope in scopes)
    return list(dict.fromkeys(each for each in found if each is not None))


def supporting_types() -> list[griffe.Object]:
    """The types that public signatures name, and the aliases that those name in turn."""
    signatures = [each for owner in public() for each in (owner, *members(owner))]
    waiting = [each for signature in signatures for each in types_in(signature)]
    found = []
    while waiting:
        item = waiting.pop()
        if item not in found + public() and item.name not in INTERNAL:
            found.append(item)
            waiting += [each for each in types_in(item) if not each.is_class]
    return sorted(found, key=lambda each: each.name.lower())


def commands() -> dict[str, argparse.ArgumentParser]:
    return next(action.choices for action in build_parser()._actions if action.dest == "command")


# Writing Markdown


def code(expression: griffe.Expr | str, scope: griffe.Object) -> str:
    """An expression as it is written, but with the value in place of a named constant."""
    value = getattr(find(str(expression), scope.module), "value", None)
    is_constant = isinstance(value, str)  # griffe keeps a literal as its text
    return str(value if is_constant else expression).replace("'", '"')


def type_of(annotation: griffe.Expr | str) -> str:
    return str(annotation).strip("'").replace("'", '"')  # a forward reference is in quotes


def parameter_list(item: griffe.Object) -> list[str]:
    parts = []
    for parameter in parameters(item):
        if is_keyword_only(parameter) and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        part = f"{stars}{parameter.name}: {type_of(parameter.annotation)}"
        if parameter.default is not None and not stars:
            part += f" = {code(parameter.default, item)}"
        parts.append(part)
    return parts


def wrapped(start: str, parts: list[str], end: str) -> str:
    one_line = start + ", ".join(parts) + end
    if len(one_line) <= WIDTH:
        return one_line
    return "\n".join([start, *(f"    {part}," for part in parts), end])


def signature(item: griffe.Object) -> str:
    name = title(item)
    parts = parameter_list(item)
    if item.is_function:
        return wrapped(f"{name}(", parts, f") -> {type_of(item.returns)}")
    if "property" in item.labels:
        return f"{name}: {type_of(item.annotation)}"
    if item.is_attribute:  # a type alias
        if arguments := getattr(getattr(item.value, "slice", None), "elements", None):
            parts = [code(each, item) for each in arguments]
            return wrapped(f"{name} = {item.value.left}[", parts, "]")
        return f"{name} = {code(item.value, item)}"

    keywords = [f"{keyword}={value}" for keyword, value in item.keywords.items()]
    is_typed_dict = "total" in item.keywords  # whose inherited fields are listed with its own
    bases = ", ".join([*(["TypedDict"] if is_typed_dict else map(str, item.bases)), *keywords])
    if parts and not is_typed_dict:
        return wrapped(f"class {name}(", parts, ")")
    # An enum, an exception, a protocol or a TypedDict is shown as it is declared.
    constants = [each for each in item.attributes.values() if each.annotation is None]
    body = parts or [f"{each.name} = {each.value}" for each in constants]
    return "\n    ".join([f"class {name}({bases}){':' if body else ''}", *body])


def escaped(text: str) -> str:
    """Plain text with code spans, as Markdown. An underscore inside a word needs no escape."""
    pattern = r"(`[^`]*`)|([*<$]|\b_+|_+\b)"
    return re.sub(pattern, lambda match: match[1] or "".join(f"\\{c}" for c in match[2]), text)


def sections(item: griffe.Object) -> list[griffe.DocstringSection]:
    return item.docstring.parse("google", warnings=False) if item.docstring else []


def prose(item: griffe.Object) -> Iterator[str]:
    for section in sections(item):
        if section.kind.value == "text":
            for paragraph in section.value.split("\n\n"):
                is_example = paragraph.startswith("    ")  # which Markdown indents in the same way
                yield paragraph if is_example else escaped(paragraph)
        else:
            yield f"**{LISTS[section.kind.value]}**"
            yield "\n".join(map(list_item, section.value))


def list_item(entry: griffe.DocstringElement) -> str:
    name = getattr(entry, "name", entry.annotation)  # an exception has only its type
    return f"- `{name}`: {escaped(' '.join(entry.description.split()))}"


def link(name: str, page: str = "") -> str:
    return f"[`{name}`]({page}#{name.lower().replace(' ', '-').replace('.', '')})"


def links(items: list[griffe.Object]) -> str:
    return ", ".join(link(title(each)) for each in items)


def described(item: griffe.Object, level: str, listed: list[griffe.Object]) -> Iterator[str]:
    yield f"{level} {escaped(title(item))}"
    yield f"```py\n{signature(item)}\n```"
    yield from prose(item)
    if types := [each for each in types_in(item) if each in listed]:
        yield f"Types: {links(types)}."


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield API_INTRODUCTION
    yield "\n".join(f"- {topic}: {links(found)}" for topic, found in by_topic().items())
    types = supporting_types()
    for item in public():
        yield from described(item, "##", types)
        if found := members(item):
            yield f"Methods and properties: {links(found)}."
        for member in found:
            yield from described(member, "###", types)
    yield "## Types"
    yield (
        "These describe arguments and results, and are not exported from `jaxslide`. Signatures\n"
        "also name some internal types, which you never need to make:\n"
        + ", ".join(f"`{name}`" for name in sorted(INTERNAL))
        + "."
    )
    for item in types:
        yield from described(item, "###", types)


def spelled(action: argparse.Action) -> str:
    """An argument as it is typed, such as `--to {orbax,hf,peft}`."""
    if action.nargs == 0:
        return " ".join(action.option_strings)
    value = "{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper()
    return " ".join([*action.option_strings, action.metavar or value])


def flag_row(action: argparse.Action) -> list[str]:
    text = action.help % {"default": action.default}
    meaning, default = re.fullmatch(r"(.*?)(?: \(default: (.*)\))?", text).groups("")
    default = "required" if action.required else default
    return [f"`{spelled(action)}`", escaped(meaning), escaped(default)]


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`jaxslide COMMAND --help` prints the same flags, and `jaxslide --version` the version.\n"
        "`python -m jaxslide` is the same as `jaxslide`."
    )
    yield command_table("")
    for name, parser in commands().items():
        usage = [
            spelled(action) if action.required else f"[{spelled(action)}]"
            for action in parser._actions
            if action.required or not action.option_strings
        ]
        yield f"## jaxslide {name}"
        yield f"```text\njaxslide {' '.join([name, *usage])} [flags]\n```"
        yield parser.description
        positional, own, *groups = parser._action_groups
        actions = [*positional._group_actions, *own._group_actions]
        rows = [flag_row(action) for action in actions if action.dest != "help"]
        yield table(["Argument", "Meaning", "Default"], rows)
        for group in groups:
            yield f"**{group.title.capitalize()}**"
            if group.description:
                yield escaped(group.description)
            yield table(["Flag", "Meaning", "Default"], list(map(flag_row, group._group_actions)))


def command_table(page: str) -> str:
    rows = [[link(f"jaxslide {name}", page), each.description] for name, each in commands().items()]
    return table(["Command", "What it does"], rows)


def index_page() -> Iterator[str]:
    yield "# Reference"
    yield (
        "- [Python API](api.md): every public function and class.\n"
        "- [Commands](commands.md): every command, with its flags and their defaults.\n"
        "- [Limits](limits.md): the largest sizes that jaxslide accepts."
    )
    yield "## Commands"
    yield command_table("commands.md")
    for topic, found in by_topic().items():
        yield f"## {topic}"
        summaries = [escaped(each.docstring.lines[0]) for each in found]
        names = [link(each.name, "api.md") for each in found]
        yield table(["Name", "Summary"], list(zip(names, summaries, strict=True)))


def pages() -> dict[str, str]:
    blocks = {"README.md": index_page(), "api.md": api_page(), "commands.md": commands_page()}
    return {name: "\n\n".join([NOTE, *page]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8", newline="\n")
