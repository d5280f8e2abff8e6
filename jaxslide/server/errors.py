"""Errors in OpenAI's form, and which of them are the client's."""

import contextlib
import dis
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from jaxslide.engine.openai_responses import Json, error_json


def client_has_left() -> HTTPException:
    return HTTPException(499, "The client has left.")


def server_failed() -> HTTPException:
    return HTTPException(500, "The server failed. Its log says why.")


def json_of(error: HTTPException) -> Json:
    return error_json(error.status_code, error.detail, error.__cause__)


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    """While a call is read: a `ValueError` from one of jaxslide's checks is a 400.

    One from anywhere else, such as a library or a failed conversion, is a fault of the server.
    """
    try:
        yield
    except ValueError as error:
        if not _is_from_a_check(error):
            raise
        raise HTTPException(400, str(error)) from error


def _is_from_a_check(error: ValueError) -> bool:
    """Whether it comes from a `raise` statement in this package."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    is_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and frame.f_globals["__name__"].startswith("jaxslide.")
