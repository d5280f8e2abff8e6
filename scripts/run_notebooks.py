"""Run the notebooks on the demo model, and store their outputs in them.

python scripts/run_notebooks.py                                 # all of them
python scripts/run_notebooks.py notebooks/1_quick_start.ipynb   # only these
"""

import argparse
import base64
import io
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def run(path: Path) -> None:
    """A cell that fails raises, and leaves the file as it was."""
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)  # a run adds this machine's versions
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, coalesce_streams=True, record_timing=False)
    notebook.metadata = metadata
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.get("name") == "stderr":  # warnings name local paths: show, but do not store
                print(output.text, file=sys.stderr)
                cell.outputs.remove(output)
            elif "image/png" in output.get("data", {}):
                output.data["image/png"] = with_palette(output.data["image/png"])
    nbformat.write(notebook, path)


def with_palette(png: str) -> str:
    """A base64 PNG in 256 colours, which makes a plot much smaller."""
    image, smaller = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    image.convert("RGB").quantize().save(smaller, "PNG", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all of them")
    for path in parser.parse_args().notebooks or sorted(NOTEBOOKS.glob("*.ipynb")):
        print(f"Running {path.name}", flush=True)
        run(path)
