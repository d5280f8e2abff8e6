"""From a prompt to the text that the model reads, through the chat template."""

from collections.abc import Sequence

from jinja2 import TemplateError

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.text.control_tokens import escaped
from jaxslide.text.messages import Message, TextPrompt, check_messages


def render(tokenizer: Tokenizer, prompt: TextPrompt) -> str:
    """The prompt as a text in which whatever spells a control token is one."""
    if not isinstance(prompt, str):
        return apply_template(tokenizer, prompt, add_generation_prompt=True)
    return prompt if is_rendered(tokenizer, prompt) else escaped(tokenizer, prompt)


def is_rendered(tokenizer: Tokenizer, text: str) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def apply_template(
    tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool
) -> str:
    check_messages(messages)
    if not tokenizer.chat_template:
        raise ValueError(
            "This tokenizer has no chat template, as is usual for a base model. Give it plain "
            "text (--raw), or use an instruction-tuned checkpoint."
        )
    try:
        return tokenizer.apply_chat_template(
            escaped(tokenizer, list(messages)),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
        )
    except TemplateError as error:
        raise ValueError(f"The chat template refuses these messages: {error}") from None
