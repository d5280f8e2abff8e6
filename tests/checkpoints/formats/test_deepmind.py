import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert

TABLE = {"input_embedding": np.ones((4, 2), np.float32)}
LAYOUTS = {
    "as released": {"transformer/embedder": TABLE},
    "from save_params": {"embedder": TABLE},
    "from a trainer": {"params": {"embedder": TABLE}, "step": 1},
}
WAY_OUT = "DeepMind.*Hugging Face release.*jaxslide convert"


def write(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_told_apart_with_the_way_out(layout, folder, tmp_path):
    archive = tmp_path / "archive"
    checkpoint = write(LAYOUTS[layout], archive / "gemma3-1b-it")
    (archive / "tokenizer.model").touch()
    for read in (jaxslide.load, jaxslide.load_tokenizer, lambda s: convert(s, tmp_path / "out")):
        for source in (checkpoint, archive):
            with pytest.raises(CheckpointError, match=WAY_OUT):
                read(source)
    shutil.copy(folder / "config.json", checkpoint)
    with pytest.raises(CheckpointError, match=WAY_OUT):
        jaxslide.load(checkpoint)


def test_another_orbax_checkpoint_is_not_called_deepminds(tmp_path):
    with pytest.raises(CheckpointError, match="has no config.json"):
        jaxslide.load(write({"kernel": np.ones(2)}, tmp_path / "other"))
