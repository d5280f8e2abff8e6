"""Reads the values of flags that are not plain numbers or strings: argparse's `type=` functions."""

import argparse
import re


class Default(int):
    """A flag's default, which can be told from the same number given by the user."""


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected a count of at least 1, not {text}")
    return int(text)


def gibibytes(text: str) -> int:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"expected a number of GiB, such as 0.5, not {text}")
    return round(float(text) * 2**30)


def cluster(text: str) -> str | tuple[str, int, int]:
    if text == "auto":
        return text
    match = re.fullmatch(r"([^,\s]+:\d{1,5}), ?(\d+), ?(\d+)", text)
    if not match or int(match[3]) >= int(match[2]):
        raise argparse.ArgumentTypeError(
            "expected auto, or the first host's address, the number of hosts and this one's index "
            f"from 0, such as 10.0.0.2:8476,4,0, not {text}"
        )
    return match[1], int(match[2]), int(match[3])


def mesh(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*) ?[,x] ?([1-9]\d*)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected two counts of devices, such as 1,8, not {text}")
    return int(match[1]), int(match[2])


def bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a token id and a number, such as 107=-100, not {text}"
        ) from None


def layers(text: str) -> list[int]:
    indices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r" ?(\d{1,3})(?:-(\d{1,3}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise argparse.ArgumentTypeError(f"expected layers such as 0,4,12-17, not {text}")
        indices += span
    return indices


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
