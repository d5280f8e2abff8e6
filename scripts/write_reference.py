"""Writes docs/reference/ from the docstrings and the command line's parser.

Run `python scripts/write_reference.py` after changing either. The source is read and not imported,
so that types appear as they are written, whichever libraries and versions are installed.
"""

import argparse
import ast
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import jaxslide
from jaxslide.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTE = "<!-- Written by scripts/write_reference.py. Edit the docstrings and the parser instead. -->"
TOPICS = {
    "checkpoints": "Loading and saving",
    "text": "Text and conversations",
    "decoding": "Generating and scoring ids",
    "model": "The model and its cache",
    "training": "Training",
    "bench": "Evaluation",
    "core": "Configuration and errors",
}
LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
WIDTH = 88
# Signatures name these, but only jaxslide makes them and looks inside them.
INTERNAL = {"Destination", "Hook", "KV", "Request", "SourceSettings", "Vision"}
API_INTRODUCTION = """\
Every name here is imported from `jaxslide`, except `EvalModel`, which is in
`jaxslide.bench.evaluation`. A type such as `Int[Array, "batch time"]` is jaxtyping's way to write
an array of integers with those two axes. jaxslide's own are explained under [Types](#types).

Models, caches, samplers, drafts, batches, training states and `Generation` are immutable pytrees.
Besides the methods below, each has Flax's `replace(field=value)`, which returns a changed copy."""

# Reading the source


@dataclasses.dataclass(frozen=True)
class Definition:
    """A function, class, method, type alias or constant, with the module that it is written in."""

    name: str
    module: str
    node: ast.stmt
    docstring: str

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)


@functools.cache
def statements(module: str) -> list[ast.stmt]:
    path = ROOT / f"{module.replace('.', '/')}.py"
    return ast.parse(path.read_text(encoding="utf-8")).body


def definitions(module: str, body: list[ast.stmt]) -> dict[str, Definition]:
    """By name. Of a function's overloads the last counts, and of a property the getter."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        match node, following:
            case ast.FunctionDef(decorator_list=[ast.Attribute(attr="setter")]), _:
                continue
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name), _:
                docstring = ast.get_docstring(node) or ""
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), ast.Expr(
                ast.Constant(str(text))
            ):
                docstring = " ".join(text.split())
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), _:
                docstring = ""
            case _:
                continue
        found[name] = Definition(name, module, node, docstring)
    return found


@functools.cache
def find(module: str, name: str) -> Definition | None:
    """What `name` means in `module`, or None if it is not jaxslide's."""
    for node in statements(module):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("jaxslide.")
        if is_ours and name in [alias.name for alias in node.names]:
            return find(node.module, name)
    return definitions(module, statements(module)).get(name)


def public() -> list[Definition]:
    found = [find("jaxslide._api", name) for name in jaxslide.__all__]
    found.append(find("jaxslide.bench.evaluation", "EvalModel"))
    return sorted(found, key=lambda each: each.name.lower())


def inside(owner: Definition, kind: type[ast.stmt]) -> dict[str, Definition]:
    """A class's methods (`FunctionDef`), fields (`AnnAssign`) or constants (`Assign`)."""
    found = definitions(owner.module, owner.node.body) if owner.is_class else {}
    return {name: each for name, each in found.items() if isinstance(each.node, kind)}


def members(owner: Definition) -> list[Definition]:
    """The methods and properties of a class, without those that only jaxslide itself calls."""
    for_decoding = inside(find("jaxslide.decoding.drafts", "Draft"), ast.FunctionDef)
    return [
        dataclasses.replace(each, name=f"{owner.name}.{name}")
        for name, each in inside(owner, ast.FunctionDef).items()
        if name == "__call__" or not name.startswith("_")
        if not (owner.name.endswith("Draft") and name in for_decoding)
    ]


def parameters(definition: Definition) -> list[tuple[str, ast.expr | None, ast.expr | None]]:
    """The name, type and default of each, with a "*" before those that are keyword-only."""
    node = inside(definition, ast.FunctionDef).get("__init__", definition).node
    if isinstance(node, ast.ClassDef):
        return fields(definition)
    if not isinstance(node, ast.FunctionDef):
        return []
    args = node.args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    found = [(a.arg, a.annotation, d) for a, d in zip(args.args, defaults, strict=True)]
    if args.vararg:
        found.append((f"*{args.vararg.arg}", args.vararg.annotation, None))
    elif args.kwonlyargs:
        found.append(("*", None, None))
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    found += [(a.arg, a.annotation, d) for a, d in keywords]
    if args.kwarg:
        found.append((f"**{args.kwarg.arg}", args.kwarg.annotation, None))
    return [each for each in found if each[0] not in ("self", "cls")]


def fields(owner: Definition) -> list[tuple[str, ast.expr | None, ast.expr | None]]:
    """The parameters of a dataclass or a named tuple."""
    class_options = " ".join(map(ast.unparse, owner.node.decorator_list + owner.node.keywords))
    positional, keywords = [], []
    for name, field in inside(owner, ast.AnnAssign).items():
        if not name.startswith("_") and "ClassVar" not in ast.unparse(field.node.annotation):
            is_keyword = "kw_only=True" in class_options + ast.unparse(field.node)
            parameter = name, field.node.annotation, default_of(field.node.value)
            (keywords if is_keyword else positional).append(parameter)
    return [*positional, ("*", None, None), *keywords] if keywords else positional


def default_of(value: ast.expr | None) -> ast.expr | None:
    """A field's default, which may be inside `field(default=...)` or `_field(default, ...)`."""
    if not (isinstance(value, ast.Call) and ast.unparse(value.func).endswith("field")):
        return value
    options = {keyword.arg: keyword.value for keyword in value.keywords}
    if factory := options.get("default_factory"):
        return ast.Call(factory, [], [])
    return value.args[0] if value.args else options.get("default")


def types_in(definition: Definition) -> list[Definition]:
    """jaxslide's own types that its signature names."""
    node = definition.node
    written = [annotation for _, annotation, _ in parameters(definition)]
    written += [getattr(node, "returns", None), getattr(node, "value", None)]
    text = " ".join(ast.unparse(part) for part in written if part)
    names = sorted(set(re.findall(r"(?<![\w.])[A-Z]\w*", text)))
    return [found for name in names if (found := find(definition.module, name))]


def supporting_types() -> list[Definition]:
    """The aliases and classes that public signatures name, and the aliases that those name."""
    signatures = [each for owner in public() for each in (owner, *members(owner))]
    waiting = [each for signature in signatures for each in types_in(signature)]
    found = set()
    while waiting:
        definition = waiting.pop()
        if definition not in found and definition.name not in INTERNAL:
            found.add(definition)
            waiting += [each for each in types_in(definition) if not each.is_class]
    return sorted(found - set(public()), key=lambda each: (each.name.lower(), each.module))


def commands() -> dict[str, argparse.ArgumentParser]:
    return next(action.choices for action in build_parser()._actions if action.dest == "command")


# Writing Markdown


def code(node: ast.expr, module: str) -> str:
    """An expression as it is written, but with the value in place of a named constant."""
    match node:
        case ast.Name(name):
            constant = find(module, name)
        case ast.Attribute(ast.Name(owner), name) if found := find(module, owner):
            constant = inside(found, ast.AnnAssign).get(name)
        case _:
            constant = None
    if constant and isinstance(getattr(constant.node, "value", None), ast.Constant):
        node = constant.node.value
    return ast.unparse(node).replace("'", '"')


def wrapped(start: str, parts: list[str], end: str) -> str:
    one_line = start + ", ".join(parts) + end
    if len(one_line) <= WIDTH:
        return one_line
    return "\n".join([start, *(f"    {part}," for part in parts), end])


def signature(definition: Definition) -> str:
    name, node = definition.name, definition.node
    written = functools.partial(code, module=definition.module)

    def type_of(annotation: ast.expr) -> str:
        return written(annotation).strip('"')  # a forward reference is in quotes

    parts = [
        parameter
        + (f": {type_of(annotation)}" if annotation else "")
        + (f" = {written(default)}" if default else "")
        for parameter, annotation, default in parameters(definition)
    ]
    match node:
        case ast.Assign(value=ast.Subscript(generic, ast.Tuple(arguments))):
            return wrapped(f"{name} = {written(generic)}[", list(map(written, arguments)), "]")
        case ast.Assign() | ast.AnnAssign():
            return f"{name} = {written(node.value)}"
        case ast.FunctionDef(decorator_list=[ast.Name("property")]):
            return f"{name}: {type_of(node.returns)}"
        case ast.FunctionDef():
            return wrapped(f"{name}(", parts, f") -> {type_of(node.returns)}")
    bases = ", ".join(map(written, node.bases + node.keywords))
    if parts and not bases.startswith("TypedDict"):
        return wrapped(f"class {name}(", parts, ")")
    # An enum, an exception, a protocol or a TypedDict is shown as it is declared.
    body = parts or [written(each.node) for each in inside(definition, ast.Assign).values()]
    return "\n    ".join([f"class {name}({bases}){':' if body else ''}", *body])


def escaped(text: str) -> str:
    """Plain text with code spans, as Markdown. An underscore inside a word needs no escape."""
    pattern = r"(`[^`]*`)|([*<$]|\b_+|_+\b)"
    return re.sub(pattern, lambda match: match[1] or "".join(f"\\{c}" for c in match[2]), text)


def entries(paragraph: str) -> dict[str, str]:
    """The description of each name in a paragraph that begins with a line such as "Args:"."""
    found = re.findall(r"^ {4}([*\w]+): (.*(?:\n {5}.*)*)", paragraph, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def prose(docstring: str) -> Iterator[str]:
    for paragraph in filter(None, docstring.split("\n\n")):
        title = LISTS.get(paragraph.partition(":\n")[0])
        if title:
            items = (f"- `{name}`: {escaped(text)}" for name, text in entries(paragraph).items())
            yield f"**{title}**\n\n" + "\n".join(items)
        elif paragraph.startswith("    "):  # an example, which Markdown indents in the same way
            yield paragraph
        else:
            yield escaped(paragraph)


def link(name: str, page: str = "") -> str:
    return f"[`{name}`]({page}#{name.lower().replace(' ', '-').replace('.', '')})"


def section(definition: Definition, level: str, listed: list[Definition]) -> Iterator[str]:
    yield f"{level} {escaped(definition.name)}"
    yield f"```py\n{signature(definition)}\n```"
    yield from prose(definition.docstring)
    if types := [link(each.name) for each in types_in(definition) if each in listed]:
        yield f"Types: {', '.join(types)}."


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def by_topic() -> dict[str, list[Definition]]:
    found = {title: [] for title in TOPICS.values()}
    for each in public():
        found[TOPICS[each.module.split(".")[1]]].append(each)
    return found


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield API_INTRODUCTION
    yield "\n".join(
        f"- {title}: {', '.join(link(each.name) for each in found)}"
        for title, found in by_topic().items()
    )
    types = supporting_types()
    for definition in public():
        yield from section(definition, "##", types)
        if found := members(definition):
            yield f"Methods and properties: {', '.join(link(each.name) for each in found)}."
        for member in found:
            yield from section(member, "###", types)
    yield "## Types"
    yield (
        "These describe arguments and results, and are not exported from `jaxslide`. Signatures\n"
        "also name some internal types, which you never need to make:\n"
        + ", ".join(f"`{name}`" for name in sorted(INTERNAL))
        + "."
    )
    for definition in types:
        yield from section(definition, "###", types)


def spelled(action: argparse.Action) -> str:
    """An argument as it is typed, such as `--to {orbax,hf,peft}`."""
    choices = action.choices and "{" + ",".join(action.choices) + "}"
    value = [] if action.nargs == 0 else [action.metavar or choices or action.dest.upper()]
    return " ".join([*action.option_strings, *value])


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
            yield from prose(group.description or "")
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
    for title, found in by_topic().items():
        yield f"## {title}"
        summaries = [escaped(each.docstring.partition("\n")[0]) for each in found]
        names = [link(each.name, "api.md") for each in found]
        yield table(["Name", "Summary"], list(zip(names, summaries, strict=True)))


def pages() -> dict[str, str]:
    blocks = {"README.md": index_page(), "api.md": api_page(), "commands.md": commands_page()}
    return {name: "\n\n".join([NOTE, *page]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8", newline="\n")
