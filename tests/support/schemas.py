"""Random JSON schemas for the arguments of tools."""

NAMES = ["a", "ab", "B", "city", "first name", "é", "None", "7", 'q"', "name"]
AWKWARD_NAMES = ["dc:title", "x[0]", " a", "", "a,b"]
TEXTS = ["", "yes", 'say "hi"', "a\nb\\", "{x:1}", "<escape>", '<|"|>', "é😀", "\x01"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_object(rng, depth=0, has_definitions=True):
    pool = NAMES + AWKWARD_NAMES * (rng.random() < 0.1)
    names = list(dict.fromkeys(pick(rng, pool) for _ in range(rng.integers(4))))
    schema = {
        "type": "object",
        "properties": {name: random_value(rng, depth + 1, has_definitions) for name in names},
        "required": [name for name in names if rng.random() < 0.6],
    }
    others = pick(rng, [None, False, False, {"type": "integer"}])
    return schema if others is None else schema | {"additionalProperties": others}


def random_value(rng, depth, has_definitions):
    low = int(rng.integers(-20, 20))
    scalars = [
        {"type": "string"},
        {"type": "string", "minLength": 2, "maxLength": 5},
        {"type": "string", "pattern": r'^[a-c"\\]{1,3}-\d$'},
        {"type": "string", "format": "date"},
        {"enum": [pick(rng, TEXTS), pick(rng, TEXTS), low, None]},
        {"const": {"k": [pick(rng, TEXTS), 1.5]}},
        {"type": "integer", "minimum": low, "maximum": low + 30, "multipleOf": 3},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 2},
        {"type": ["boolean", "null"]},
        *[{"$ref": "#/$defs/Shared"}] * has_definitions,
    ]
    kind = rng.integers(6) if depth < 3 else 5
    if kind == 0:
        return random_object(rng, depth, has_definitions)
    if kind == 1:
        items = random_value(rng, depth + 1, has_definitions)
        return {"type": "array", "items": items, "minItems": int(rng.integers(2)), "maxItems": 3}
    if kind == 2:
        return {"anyOf": [random_value(rng, depth + 1, has_definitions) for _ in range(2)]}
    return pick(rng, scalars)


def random_tools(rng, strict=False):
    """Three tools, of which one's name begins another's."""
    tools = []
    for name in ("get", "get_all", "a.b-c"):
        shared = random_object(rng, depth=2, has_definitions=False)
        parameters = random_object(rng) | {"$defs": {"Shared": shared}}
        function = {"name": name, "description": "Does it.", "parameters": parameters}
        tools.append({"type": "function", "function": function | {"strict": strict}})
    return tools
