"""`ChatFormat`: the control tokens in which a family of models writes conversations.

A chat template says where they go. This says what they mean, and nothing else spells one out.
"""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolMarkers:
    """The markers around a tool's declaration, a call, a result, and a string inside those."""

    start_of_declaration: str
    end_of_declaration: str
    start_of_call: str
    end_of_call: str
    start_of_result: str
    end_of_result: str
    quote: str

    @property
    def in_replies(self) -> tuple[str, ...]:
        """Those that the model writes, which are part of its reply's text."""
        return (self.start_of_call, self.end_of_call, self.quote)

    @property
    def in_prompts(self) -> tuple[str, ...]:
        """Those that only a template writes."""
        declaration = (self.start_of_declaration, self.end_of_declaration)
        return (*declaration, self.start_of_result, self.end_of_result)


@dataclass(frozen=True, kw_only=True)
class ThoughtMarkers:
    """How a model thinks before it answers. It writes `start`, `label`, its thought, and `end`.

    Attributes:
        label: Ordinary text, which is no part of the thought.
        switch: What a template puts in the system turn to turn thinking on.
    """

    start: str
    label: str
    end: str
    switch: str

    @property
    def opening(self) -> str:
        """All that comes before a thought."""
        return self.start + self.label


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """How each control token is spelled.

    Attributes:
        image_token: The one that an image's features fill.
        reads_images: Whether jaxslide can show an image to a model of this family.
        audio_and_video: The markers of those, which jaxslide does not read.
        thoughts: None for a family whose models do not think.
    """

    start_of_turn: str
    end_of_turn: str
    start_of_image: str
    end_of_image: str
    image_token: str
    reads_images: bool = True
    audio_and_video: tuple[str, ...] = ()
    tools: ToolMarkers
    thoughts: ThoughtMarkers | None = None
    bos: str = "<bos>"
    eos: str = "<eos>"
    pad: str = "<pad>"
    unk: str = "<unk>"

    @property
    def image_markers(self) -> tuple[str, ...]:
        return (self.start_of_image, self.end_of_image, self.image_token)

    @property
    def turn_and_image_markers(self) -> tuple[str, ...]:
        return (self.start_of_turn, self.end_of_turn, *self.image_markers)

    @property
    def thought_markers(self) -> tuple[str, ...]:
        return (self.thoughts.start, self.thoughts.end) if self.thoughts else ()

    @property
    def unread_media(self) -> tuple[str, ...]:
        """Those that stand for something that jaxslide cannot give to the model."""
        images = () if self.reads_images else self.image_markers
        return (*images, *self.audio_and_video)

    @property
    def special_tokens(self) -> tuple[str, ...]:
        """Those that a tokenizer of this family flags as special, or should."""
        return (self.bos, self.eos, self.pad, self.unk, *self.turn_and_image_markers)

    @property
    def in_prompts(self) -> tuple[str, ...]:
        """Those that give a conversation its structure, and are never part of a reply's text."""
        switch = (self.thoughts.switch,) if self.thoughts else ()
        return (*self.special_tokens, *self.audio_and_video, *self.tools.in_prompts, *switch)

    @property
    def in_replies(self) -> tuple[str, ...]:
        """Those that the model writes around its thought and its calls."""
        return (*self.tools.in_replies, *self.thought_markers)


GEMMA_3 = ChatFormat(
    start_of_turn="<start_of_turn>",
    end_of_turn="<end_of_turn>",
    start_of_image="<start_of_image>",
    end_of_image="<end_of_image>",
    image_token="<image_soft_token>",
    tools=ToolMarkers(  # only FunctionGemma has these
        start_of_declaration="<start_function_declaration>",
        end_of_declaration="<end_function_declaration>",
        start_of_call="<start_function_call>",
        end_of_call="<end_function_call>",
        start_of_result="<start_function_response>",
        end_of_result="<end_function_response>",
        quote="<escape>",
    ),
)
GEMMA_4 = ChatFormat(
    start_of_turn="<|turn>",
    end_of_turn="<turn|>",
    start_of_image="<|image>",
    end_of_image="<image|>",
    image_token="<|image|>",
    reads_images=False,
    audio_and_video=("<|audio>", "<audio|>", "<|audio|>", "<|video|>"),
    tools=ToolMarkers(
        start_of_declaration="<|tool>",
        end_of_declaration="<tool|>",
        start_of_call="<|tool_call>",
        end_of_call="<tool_call|>",
        start_of_result="<|tool_response>",
        end_of_result="<tool_response|>",
        quote='<|"|>',
    ),
    thoughts=ThoughtMarkers(
        start="<|channel>", label="thought\n", end="<channel|>", switch="<|think|>"
    ),
)
CHAT_FORMATS = (GEMMA_3, GEMMA_4)


def chat_format_of(tokens: Container[str]) -> ChatFormat:
    """The format whose turns a vocabulary of these `tokens` can end, or else Gemma 3's."""
    return next((each for each in CHAT_FORMATS if each.end_of_turn in tokens), GEMMA_3)
