"""`TextSettings`: what the keywords of the text functions become."""

import dataclasses
from collections.abc import Sequence
from typing import Self, TypedDict

from jaxslide.core.sampler import OPTIONS
from jaxslide.decoding.drafts import Draft
from jaxslide.decoding.settings import Keys, Samplers, Settings, StopTokens, TokenLimits
from jaxslide.text.detokenizer import check_stop_strings


class Options(TypedDict, total=False):
    """The fields of `TextSettings` as keywords, so that editors and type checkers know them."""

    stop: str | Sequence[str]
    max_new_tokens: TokenLimits
    sampler: Samplers
    key: Keys
    stop_tokens: StopTokens
    draft: Draft | None
    quantize_cache: str | None
    pan_and_scan: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    """`Settings`, with those that concern only text. `complete` describes each field."""

    stop: str | Sequence[str] = ()
    pan_and_scan: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stop", check_stop_strings(self.stop))

    def with_options(self, options: Options) -> Self:
        """These settings, overridden by a caller's keywords."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in options:
            if name not in known:
                hint = " Sampling settings go in sampler=Sampler(...)." if name in OPTIONS else ""
                raise TypeError(f"Unknown option {name!r}; there are {', '.join(known)}.{hint}")
        return dataclasses.replace(self, **options)
