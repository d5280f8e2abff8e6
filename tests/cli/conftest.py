import io
import sys

import pytest

from jaxslide.cli.main import main


@pytest.fixture
def cli(capsys, monkeypatch, folder):
    def cli(command, *flags, stdin=b"", model=folder, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        shared = [f"--model={model}", "--max-new-tokens=12", "--dtype=float32"]
        try:
            code = main([command, *shared, *map(str, flags)])
        except SystemExit as exit:
            code = exit.code
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    return cli
