"""Getting every part of a tool, a call and a result to the model, under any template.

Templates for tools write the few keywords that they know. A trial rendering, with a label in every
value, shows which those are. The rest of a schema then goes into the nearest description, and a
result that would lose a part is written as JSON. What cannot be carried like that is refused.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from jaxslide.core.limits import MAX_INLINED_VALUES, MAX_NESTING
from jaxslide.text.messages import parts_of
from jaxslide.text.sentinels import Labels
from jaxslide.text.templates import ChatTemplate, Conversation, Ending
from jaxslide.text.tools import signature_of
from jaxslide.text.values import TOO_DEEP, to_plain

# These say nothing about which calls are right.
_ANNOTATIONS = ("title", "$schema", "$id", "$comment", "strict", "return")


@dataclasses.dataclass(eq=False)
class _Node:
    """A tool, its parameters, or one of their properties or items.

    Attributes:
        path: The keys that lead to it from its parent.
        schema: Its keywords.
        parent: None for a tool's signature.
        lost: The keywords that the template leaves out. A description counts even if it has none.
    """

    path: tuple[str, ...]
    schema: dict[str, Any]
    parent: "_Node | None" = None
    lost: list[str] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        if self.parent is None:
            return self.schema["name"]
        return f"{self.parent.name}.{self.path[-1]}".replace(".parameters.", ".")

    @property
    def is_property(self) -> bool:
        return self.path[:1] == ("properties",)

    def children(self) -> Iterator["_Node"]:
        inner: dict[tuple[str, ...], Any]
        inner = {(key,): self.schema.get(key) for key in ("parameters", "items")}
        if isinstance(properties := self.schema.get("properties"), dict):
            inner |= {("properties", name): each for name, each in properties.items()}
        return (_Node(path, each, self) for path, each in inner.items() if isinstance(each, dict))

    def keywords(self) -> list[str]:
        """Its own keywords that tell the model something, apart from its name and type."""
        skipped = {"type", *_ANNOTATIONS, *(child.path[0] for child in self.children())}
        if self.parent is None:
            skipped.add("name")
        if self.schema.get("additionalProperties") is False:  # the model sees the list as it is
            skipped.add("additionalProperties")
        required = self.parent.schema.get("required") if self.parent else None
        if self.is_property and not (isinstance(required, list) and self.path[-1] in required):
            skipped.add("nullable")  # it can be left out instead
        return [keyword for keyword in self.schema if keyword not in skipped]


def with_whole_tools(
    template: ChatTemplate, conversation: Conversation, ending: Ending
) -> Conversation:
    """The conversation in a form of which the template loses nothing about tools."""
    if not conversation.tools and not any(_values_of(conversation)):
        return conversation
    conversation = Conversation(*map(to_plain, conversation))
    _keep_values(template, conversation, ending)
    if not any(map(_loses_something, _traced_nodes(template, conversation, ending))):
        return conversation

    inliner = _Inliner()
    for signature in map(signature_of, conversation.tools):
        if isinstance(parameters := signature.get("parameters"), dict):
            signature["parameters"] = inliner.simplified(parameters, signature["name"])
    nodes = _traced_nodes(template, conversation, ending)
    for node in nodes:
        if node.is_property and "description" in node.lost:
            _check_is_written(template, conversation, ending, node)
    notes = [_note_on(node) for node in nodes if _loses_something(node)]
    for holder, note in notes:
        holder["description"] = f"{holder.get('description') or ''} {note}".strip()
    return conversation


def _values_of(conversation: Conversation) -> Iterator[tuple[int, dict[str, Any], str]]:
    """The number of the message, the holder and the key of each call's arguments and result."""
    for number, message in enumerate(conversation.messages, 1):
        for call in message.get("tool_calls", ()):
            yield number, signature_of(call), "arguments"
        if message["role"] == "tool":
            yield number, message, "content"


def _keep_values(template: ChatTemplate, conversation: Conversation, ending: Ending) -> None:
    """Write as JSON each result that would lose a part. Arguments have no other form."""
    trial, labels, expected = Conversation(*map(to_plain, conversation)), Labels(), []
    for _, holder, key in _values_of(trial):
        is_text = key == "content" and (isinstance(holder[key], str) or parts_of(holder))
        expected.append(set() if is_text else labels.put_in_every_value(holder, key))
    found = labels.found(template.try_render(trial, ending)) if any(expected) else set()
    for (number, holder, key), own in zip(_values_of(conversation), expected, strict=True):
        if key == "arguments" and not own <= found:
            raise ValueError(
                f"The chat template leaves out some of the arguments of a call in message {number}."
                " Take those out, or use another template."
            )
        is_lost_for_being_empty = not holder[key] and key == "content" and template.skips_empty
        if is_lost_for_being_empty or not own <= found:
            holder[key] = json.dumps(holder[key], ensure_ascii=False)


def _nodes_of(tools: list[dict[str, Any]]) -> list[_Node]:
    nodes = [_Node((), signature_of(tool)) for tool in tools]
    for node in nodes:  # which grows, until the last has no children
        nodes += node.children()
    return nodes


def _traced_nodes(
    template: ChatTemplate, conversation: Conversation, ending: Ending
) -> list[_Node]:
    """The nodes of the conversation's own tools, each with what it loses."""
    if not conversation.tools:
        return []
    trial, labels, expected = to_plain(conversation.tools), Labels(), []
    for node in _nodes_of(trial):
        node.schema["description"] = str(node.schema.get("description") or "")
        expected.append({k: labels.put_in_every_value(node.schema, k) for k in node.keywords()})
    found = labels.found(template.try_render(conversation._replace(tools=trial), ending))
    nodes = _nodes_of(conversation.tools)
    for node, by_keyword in zip(nodes, expected, strict=True):
        node.lost = [keyword for keyword, own in by_keyword.items() if not own <= found]
    return nodes


def _lost_values(node: _Node) -> dict[str, Any]:
    values = {keyword: node.schema.get(keyword) for keyword in node.lost}
    return {key: value for key, value in values.items() if value or key != "description"}


def _loses_something(node: _Node) -> bool:
    return bool(_lost_values(node)) or (node.is_property and "description" in node.lost)


def _check_is_written(
    template: ChatTemplate, conversation: Conversation, ending: Ending, node: _Node
) -> None:
    """A property that shows no description may not be there at all."""
    assert node.parent is not None
    holder, properties = node.parent.schema, node.parent.schema["properties"]
    # With another beside it, since a template may treat an empty list differently.
    holder["properties"] = trial = properties | {f"{node.path[-1]} again": {"type": "string"}}
    with_it = template.try_render(conversation, ending)
    del trial[node.path[-1]]
    without_it = template.try_render(conversation, ending)
    holder["properties"] = properties
    if with_it is not None and with_it == without_it:
        raise ValueError(
            f"The chat template leaves out the parameter `{node.name:.200}` of the tools, so the "
            "model would never see it. Rename or remove it, or use another template."
        )


def _note_on(node: _Node) -> tuple[dict[str, Any], str]:
    """The nearest schema whose description is written, and the node's lost keywords for that."""
    values, holder = _lost_values(node), node
    if not values:
        return {}, ""
    while "description" in holder.lost:
        if holder.parent is None:
            raise ValueError(
                f"The chat template leaves out `{next(iter(_lost_values(node))):.60}` of "
                f"`{node.name:.200}` in the tools, so the model would never see it. Remove that, "
                "or use another template."
            )
        for key in reversed(holder.path):
            values = {key: values}
        holder = holder.parent
    return holder.schema, json.dumps(values, ensure_ascii=False)


class _Inliner:
    """Writes schemas in the plain form that templates know, up to a limit on all of them."""

    def __init__(self) -> None:
        self._num_values = 0

    def simplified(self, parameters: dict[str, Any], tool: str) -> dict[str, Any]:
        """With each `$ref` inlined. One that leads back to itself stays, with the definitions."""
        self._root, self._tool, self._is_recursive = parameters, tool, False
        definitions = {k: v for k, v in parameters.items() if k in ("$defs", "definitions")}
        rest = {k: v for k, v in parameters.items() if k not in definitions}
        inlined = self._inlined(rest, ("#",), 0)
        return inlined | definitions if self._is_recursive else inlined

    def _inlined(self, value: Any, inside: tuple[str, ...], depth: int) -> Any:
        self._num_values += 1
        if self._num_values > MAX_INLINED_VALUES:
            raise ValueError(
                f"With each `$ref` written out, the tools have over {MAX_INLINED_VALUES:,} values. "
                "Simplify them."
            )
        if depth > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if isinstance(value, list):
            return [self._inlined(item, inside, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        schema = {key: self._inlined(item, inside, depth + 1) for key, item in value.items()}
        if isinstance(reference := schema.get("$ref"), str):
            if reference in inside:
                self._is_recursive = True
            else:
                target = self._target(schema.pop("$ref"))
                target = self._inlined(target, (*inside, reference), depth + 1)
                schema = _merged(target, schema) or schema | {"allOf": [target]}
        return _without_needless_choices(schema)

    def _target(self, reference: str) -> dict[str, Any]:
        start, *keys = reference.split("/")
        target: Any = self._root if start == "#" else None
        for key in keys:
            name = key.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise ValueError(
                f"The `$ref` {reference!r:.80} of the tool `{self._tool:.60}` is not among its "
                "parameters' `$defs`. Write that schema in its place."
            )
        return target


def _merged(inner: dict[str, Any], outer: dict[str, Any]) -> dict[str, Any] | None:
    """One schema that says what both do, or None if they give a keyword different values."""
    differing = {key for key in inner.keys() & outer.keys() if inner[key] != outer[key]}
    if differing - {"description", *_ANNOTATIONS}:
        return None
    if "description" in differing:
        outer = outer | {"description": f"{outer['description']} {inner['description']}"}
    return inner | outer


def _without_needless_choices(schema: dict[str, Any]) -> dict[str, Any]:
    """A choice of one schema becomes that schema, and a choice of null becomes `nullable`."""
    if isinstance(kinds := schema.get("type"), list) and len(kinds) == 2 and "null" in kinds:
        schema = schema | {"type": kinds[kinds[0] == "null"], "nullable": True}
    for keyword in ("anyOf", "oneOf", "allOf"):
        if not isinstance(options := schema.get(keyword), list):
            continue
        real = [each for each in options if each != {"type": "null"}]
        rest = {key: value for key, value in schema.items() if key != keyword}
        if len(real) != 1 or not isinstance(real[0], dict):
            continue
        if (merged := _merged(real[0], rest)) is not None:
            schema = merged | ({"nullable": True} if real != options else {})
    return schema
