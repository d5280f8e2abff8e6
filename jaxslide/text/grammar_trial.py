"""A script that tries a grammar out, and prints its problem if it has one.

llguidance bounds each step of a reply, but not all the work of building a grammar, and that work
cannot be interrupted. So it is first done here, in a process that is killed at its limits. It also
accepts some grammars in which a reply can get stuck, which random replies bring to light.

It imports nothing of jaxslide, so that it starts at once.
"""

import itertools
import json
import random
import sys
import time
from typing import Any

_ENDINGS = b'",]}'  # these are preferred, or a reply would stay in its first string


def problem_of(lark: str, num_bytes: int, seconds: float) -> str:
    """What is wrong with the grammar, or "".

    It writes random replies until they have `num_bytes` together, or for so many `seconds`.
    """
    import llguidance

    # A warning says that a part is ignored, so a reply might not match.
    _, problems = llguidance.LLMatcher.validate_grammar_with_warnings(lark)
    if problems:
        return problems[0]
    start = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), lark, log_level=0)
    generator = random.Random(0)
    deadline = time.process_time() + seconds
    matcher = start.deep_copy()
    reply = bytearray()
    for _ in range(num_bytes):
        byte = _next_byte(matcher, generator)
        if matcher.is_error() or time.process_time() > deadline:
            break
        if byte is None or len(reply) > num_bytes / 4:
            matcher = start.deep_copy()
            reply.clear()
        else:
            matcher.consume_token(byte)
            reply.append(byte)
    if matcher.get_error().startswith("NoExtension"):
        return (
            f"a reply gets stuck after {reply[-60:].decode(errors='replace')!r}, as when "
            "patternProperties match only the names in properties, or a $ref leads only to itself"
        )
    return matcher.get_error()


def _next_byte(matcher: Any, generator: random.Random) -> int | None:
    is_allowed = matcher.compute_logit_bias()[:255]  # the rest stand for control tokens
    endings = [byte for byte in _ENDINGS if is_allowed[byte]]
    if endings and generator.random() < 0.5:
        return generator.choice(endings)
    allowed = list(itertools.compress(range(255), is_allowed))
    return generator.choice(allowed) if allowed else None


def main(lark: str, num_bytes: int, max_seconds: int, max_bytes: int, path: list[str]) -> None:
    sys.path[:] = path
    if sys.platform == "linux":  # elsewhere, only the caller's timeout bounds it
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for kind, limit in ((resource.RLIMIT_CPU, max_seconds), (resource.RLIMIT_AS, max_bytes)):
            _, hard_limit = resource.getrlimit(kind)
            if hard_limit == resource.RLIM_INFINITY or hard_limit > limit:
                resource.setrlimit(kind, (limit, limit))
    json.dump(problem_of(lark, num_bytes, max_seconds / 6), sys.stdout)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
