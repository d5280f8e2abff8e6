import importlib.metadata
import importlib.util
import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from PIL import Image

import jaxslide

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def code_cells(path):
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.long
@pytest.mark.parametrize(
    "name, expected, plots",
    [
        ("1_quick_start", "My name is Mira", 0),
        ("2_inside_the_ring", "guesses accepted; same: True", 2),
        ("3_lora_fine_tuning", 'by the fire and said, "My name is Mira."', 1),
        ("4_inside_the_model", "Steering worked: True", 2),
        ("5_grpo", "It rose: True", 1),
    ],
)
def test_every_cell_runs_on_the_demo_model(name, expected, plots, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert expected in "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == plots


@pytest.mark.medium
def test_the_image_cell_runs_on_a_model_with_vision(seeing, tmp_path):
    Image.new("RGB", (20, 10), "teal").save(tmp_path / "teal.png")
    (cell,) = (cell for cell in code_cells(NOTEBOOKS[0]) if "vision=True" in cell)
    names = {"jaxslide": jaxslide, "VISION_MODEL": seeing.folder, "IMAGE": tmp_path / "teal.png"}
    exec(cell.partition("\n\n")[2], names)
    assert names["viewer"].messages[0]["content"][0] == {"type": "image"}
    assert len(names["viewer"].messages) == 4


def test_they_share_one_setup_and_use_public_names_only():
    assert len(NOTEBOOKS) == 5
    for cells in map(code_cells, NOTEBOOKS):
        assert cells[:3] == code_cells(NOTEBOOKS[0])[:3]
        assert set(re.findall(r"\bjaxslide\.(\w+)", "\n".join(cells))) <= set(jaxslide.__all__)


def test_installing_keeps_a_jax_that_is_new_enough_and_explains_otherwise(monkeypatch):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (lowest,) = (each.removeprefix("jax>=") for each in requirements if each.startswith("jax>="))
    commands = []

    def install(version):
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: name != "jaxslide")
            patch.setattr(importlib.metadata, "version", lambda name: version)
            patch.setattr(subprocess, "run", lambda command, check: commands.append(command))
            exec(code_cells(NOTEBOOKS[0])[1], {"INSTALL_FROM": str(ROOT)})

    install(lowest)
    with pytest.raises(RuntimeError, match=f"needs JAX {lowest} .*restart"):
        install("0.5.3")
    (command,) = commands
    assert {str(ROOT), f"jax=={lowest}", f"jaxlib=={lowest}"} <= set(command)
