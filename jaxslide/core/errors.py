"""The errors that jaxslide raises besides plain `ValueError`."""


class CheckpointError(ValueError):
    """Something stored cannot be found, read or written."""


class DoesNotFitError(CheckpointError):
    """The weights are larger than the device's free memory."""


class CacheError(ValueError):
    """A cache was asked for something that it cannot do exactly."""
