"""The errors that jaxslide raises besides plain `ValueError`, and running out of memory."""

import contextlib
import re
from collections.abc import Iterator


class CheckpointError(ValueError):
    """Something stored cannot be found, read or written."""


class DoesNotFitError(CheckpointError):
    """The weights are larger than the device's free memory."""


class CacheError(ValueError):
    """A cache was asked for something that it cannot do exactly."""


class PromptTooLongError(CacheError):
    """A prompt leaves no room for a reply."""


@contextlib.contextmanager
def when_out_of_memory(advice: str) -> Iterator[None]:
    """Add `advice` to an error from running out of memory. Also works as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            error.add_note(advice)
        raise


def is_out_of_memory(error: BaseException) -> bool:
    # JAX has no class for it, and raises a RuntimeError or a ValueError with XLA's status.
    is_jaxs = re.match(r"RESOURCE_EXHAUSTED|INTERNAL: .*Out of memory", str(error)) is not None
    return is_jaxs or isinstance(error, MemoryError)
