"""What the tests of Gemma 4's replies share."""

from tests.support.chats import A, U, call
from tests.support.tiny import EOS

START = "<|channel>"
OPEN = "<|channel>thought\n"
END = "<channel|>"
CALL = '<|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>'
THINK = {"chat_template_kwargs": {"enable_thinking": True}}
AFTER_A_RESULT = [
    U("Hi"),
    A("", tool_calls=[call("f", city="Oslo")]),
    {"role": "tool", "name": "f", "content": "3"},
]


def writing(ids, prompts=None):
    """For `stand_ins`: answers each prompt in turn with `ids` and EOS, and adds it to `prompts`."""
    prompts = [] if prompts is None else prompts
    written = []

    def choose(context):
        if not prompts or context != prompts[-1] + written:
            prompts.append(list(context))
            written.clear()
        written.append([*ids, EOS][min(len(written), len(ids))])
        return written[-1]

    return choose
