import io

from jaxslide.core import terminal


def test_text_cannot_drive_the_terminal():
    screen, pipe = io.StringIO(), io.StringIO()
    screen.isatty = lambda: True
    for file in (screen, pipe):
        terminal.show("\x1b[2J[red]é\n", file)
    assert (screen.getvalue(), pipe.getvalue()) == ("\\x1b[2J[red]é\n", "\x1b[2J[red]é\n")
