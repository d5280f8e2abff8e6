import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import jaxslide

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# For each notebook, a pattern in what it prints, and its number of plots.
RESULTS = {
    "1_quick_start": (r"(?s)My name is Mira.*Exactness, probe +passed", 0),
    "2_inside_the_ring": ("guesses accepted; same: True", 2),
    "3_lora_fine_tuning": (r"(?s)Step 0: accuracy 0%.*Well above chance: True", 1),
    "4_inside_the_model": ("Steering worked: True", 2),
    # Each iteration's first update is on-policy, and the later ones run under `jax.no_tracing`.
    "5_grpo": (r"(?m)^(Iteration \d+: reward [\d.]+, drift 0\.000, .*\n){6}.*It rose: True", 1),
}
WHEEL = "jaxslide-0.1.0-py3-none-any.whl"


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


def sources(path):
    return ["".join(cell["source"]) for cell in code_cells(path)]


def check_results(path, cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    pattern, plots = RESULTS[path.stem]
    assert re.search(pattern, "".join("".join(output.get("text", "")) for output in outputs))
    assert sum("image/png" in output.get("data", {}) for output in outputs) == plots


@pytest.mark.colab
@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_cell_runs_on_the_demo_model(path, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(path, as_version=4)
    # The benchmark checks exactness, and times nothing.
    untimed = (
        "from jaxslide.bench import roofline\nroofline.measure = lambda _: roofline.Limits(1, 1)"
    )
    for cell in notebook.cells:
        cell.source = cell.source.replace("MINUTES = 2", f"{untimed}\nMINUTES = 1e-9")
    nbclient.execute(notebook, cwd=tmp_path)
    check_results(path, notebook.cells)
    assert list((tmp_path / "jax-cache").iterdir())
    assert "of the limit" not in str([cell.get("outputs") for cell in notebook.cells])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_stored_outputs_are_those_of_one_clean_run(path):
    """If this fails, run scripts/run_notebooks.py."""
    cells = code_cells(path)
    check_results(path, cells)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell["outputs"]):
        assert output.get("name") == "stdout" or "image/png" in output.get("data", {})
        assert not re.search(r"/\w+/|://|\r|Warning|FAILED", "".join(output.get("text", "")))
    assert path.stat().st_size < 150_000


def test_they_share_one_folded_installer_and_use_public_names_only():
    assert [path.stem for path in NOTEBOOKS] == list(RESULTS)
    assert {code_cells(path)[0]["metadata"]["cellView"] for path in NOTEBOOKS} == {"form"}
    for cells in map(sources, NOTEBOOKS):
        assert cells[0] == sources(NOTEBOOKS[0])[0] and 'quantize="auto"' in cells[1]
        code = "\n".join(cells).replace("from jaxslide.cli.main import main", "")
        assert set(re.findall(r"\bjaxslide\.(\w+)", code)) <= set(jaxslide.__all__)


def test_the_first_text_comes_within_twenty_lines():
    lines = "\n".join(sources(NOTEBOOKS[0])[1:3]).splitlines()
    assert "jaxslide.stream(" in lines[-2] and len(list(filter(None, lines))) <= 20


def test_the_image_cell_runs_on_a_model_with_vision(seeing, tokenizer, tmp_path):
    Image.new("RGB", (20, 10), "teal").save(tmp_path / "teal.png")
    (cell,) = (cell for cell in sources(NOTEBOOKS[0]) if "vision=True" in cell)
    names = {"jaxslide": jaxslide, "tokenizer": tokenizer}
    names |= {"MODEL": str(seeing.folder), "IMAGE": tmp_path / "teal.png"}
    exec(cell.partition("\n\n")[2].replace("del seeing, viewer", ""), names)
    assert names["viewer"].messages[0]["content"][0] == {"type": "image"}
    assert len(names["viewer"].messages) == 4


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Runs the first cell where jaxslide is missing, and returns what it asks pip for.

    `.ci/installs` runs the cell with the real pip.
    """
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def install(source="", upload=None, present=("matplotlib",), error="", libtpu="0.7.2"):
        asked = []

        def pip(command, **options):
            asked.extend(command[command.index("install") + 1 :])
            packages[-1].version = libtpu
            return subprocess.CompletedProcess(command, int(bool(error)), "", error)

        packages = [SimpleNamespace(name=n, version="0.7.2") for n in ("jax", "jaxlib", *present)]
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda: packages)
            patch.setattr(subprocess, "run", pip)
            if upload is not None:
                colab = SimpleNamespace(files=SimpleNamespace(upload=lambda: upload))
                patch.setitem(sys.modules, "google.colab", colab)
            cell = sources(NOTEBOOKS[0])[0]
            exec(cell.replace('INSTALL_FROM = ""', f"INSTALL_FROM = {source!r}"), {})
        return asked

    return install


@pytest.mark.parametrize(
    "source, expected",
    [
        (" https://example.com/jaxslide ", "git+https://example.com/jaxslide"),
        ("git+ssh://git@example.com/jaxslide@v1", "git+ssh://git@example.com/jaxslide@v1"),
        ("https://example.com/main.zip", "https://example.com/main.zip"),
        ("drive/jaxslide", "drive/jaxslide"),
    ],
)
def test_a_named_source_is_installed_and_jax_is_kept(install, source, expected):
    assert install(source, upload={}) == [expected, "jax==0.7.2", "jaxlib==0.7.2"]


@pytest.mark.parametrize(
    "name, expected",
    [
        (WHEEL, WHEEL),
        (WHEEL.replace(".whl", " (1).whl"), WHEEL),
        ("jaxslide-main(2) (1).zip", "jaxslide-main.zip"),
    ],
)
def test_an_upload_is_installed_under_a_name_that_pip_takes(install, name, expected):
    Path(expected).write_bytes(b"an earlier upload")
    path = Path(install(upload={name: b"this upload"})[0])
    assert (path.name, path.read_bytes()) == (expected, b"this upload")


def test_the_checkout_around_a_notebook_is_installed(install, tmp_path):
    (tmp_path / "jaxslide").mkdir()
    (tmp_path / "jaxslide" / "__init__.py").touch()
    assert install()[0] == ".."


def test_only_what_is_missing_is_installed(install):
    assert install(present=("jaxslide", "matplotlib")) == []
    assert install(present=("jaxslide",)) == ["matplotlib", "jax==0.7.2", "jaxlib==0.7.2"]


def test_colabs_tpu_gets_the_libtpu_of_its_jax(install):
    present = ("jaxslide", "matplotlib", "libtpu")
    assert install(upload={}, present=present) == ["jax[tpu]==0.7.2", "jax==0.7.2", "jaxlib==0.7.2"]
    assert install(present=present) == []  # elsewhere, it is the user's own choice
    with pytest.raises(RuntimeError, match="Restart the session"):  # as JAX is imported here
        install(upload={}, present=present, libtpu="0.0.23")


@pytest.mark.parametrize("upload", [{}, None], ids=["cancelled", "outside Colab"])
def test_without_a_source_the_cell_says_what_to_do(install, upload):
    with pytest.raises(RuntimeError, match="Set INSTALL_FROM, or upload"):
        install(upload=upload)


def test_an_error_from_pip_is_shown(install):
    with pytest.raises(RuntimeError, match="(?s)pip failed.*Wheel is invalid.*flax optax orbax"):
        install(WHEEL, error="ERROR: Wheel is invalid")
