"""The turns of a conversation, as a `Chat` keeps them."""

import dataclasses
from collections.abc import Sequence

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.model.gemma import Gemma
from jaxslide.model.vision.encoder import Features, encode_images, require_vision
from jaxslide.text.images import preprocess
from jaxslide.text.messages import Message
from jaxslide.text.multimodal import Pictures, as_list, encode_with_views
from jaxslide.text.replies import Reply


@dataclasses.dataclass(frozen=True)
class Turn:
    """One message.

    Attributes:
        role: Who wrote it.
        text: What they wrote.
        images: Each image, encoded, as a list of views: the whole of it, then any crops.
        reply: How it was generated, if the model wrote it to the end.
    """

    role: str
    text: str
    images: Sequence[Sequence[Features]] = ()
    reply: Reply | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise ValueError(f"A message is a string, not a {type(self.text).__name__}.")

    def as_message(self) -> Message:
        if not self.images:
            return {"role": self.role, "content": self.text}
        image_parts = [{"type": "image"} for _ in self.images]
        return {"role": self.role, "content": [*image_parts, {"type": "text", "text": self.text}]}


def user_turn(model: Gemma, text: str, pictures: Pictures, pan_and_scan: bool) -> Turn:
    images = []
    for picture in as_list(pictures):
        views = preprocess(picture, require_vision(model.vision).config, pan_and_scan)
        images.append(encode_images(model.vision, views, model.mesh))
    return Turn("user", text, images)


def encode_turns(model: Gemma, tokenizer: Tokenizer, turns: Sequence[Turn]) -> list[int]:
    """The ids of the conversation, ready for the model's reply."""
    views = [len(image) for turn in turns for image in turn.images]
    return encode_with_views(model, tokenizer, [turn.as_message() for turn in turns], views)


def features_of(turns: Sequence[Turn]) -> list[Features]:
    """Every view of every image, in order of appearance."""
    return [view for turn in turns for image in turn.images for view in image]
