import pytest
from etils import epath
from etils.epath import backend, gpath

import jaxslide
from jaxslide import CheckpointError
from jaxslide.cli.main import main
from jaxslide.storage import paths
from tests.support.gcs import run_isolated

INSIDE = """
import sys, pytest
from tests.support import gcs
gcs.serve()
sys.exit(pytest.main(["tests/storage/in_a_bucket.py", "-q", "-n0", "--basetemp", sys.argv[1]]))
"""


@pytest.mark.long
def test_every_format_in_a_bucket(tmp_path):
    pytest.importorskip("gcsfs")
    assert " passed" in run_isolated("-c", INSIDE, tmp_path).stdout


@pytest.mark.parametrize("url", ["s3://bucket/run", "https://example.com/run", "hf://a/b"])
def test_any_other_scheme_is_refused(model, tmp_path, monkeypatch, capsys, url):
    monkeypatch.chdir(tmp_path)
    cause = f"not {url.partition(':')[0]}://"
    for use in (
        lambda: jaxslide.load(url),
        lambda: jaxslide.save(model, url),
        lambda: jaxslide.save_cache(model, model.init_cache(1, 16), url),
        lambda: jaxslide.load_cache(model, url),
    ):
        with pytest.raises(CheckpointError, match=cause):
            use()
    assert main(["finetune", f"--data={__file__}", f"--out={url}"]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_tensorflow_is_not_used_where_it_is_installed(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("EPATH_USE_TF", "")
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", lambda bucket: False, raising=False)
    monkeypatch.setattr(paths, "_check_access", lambda bucket: None)  # so nothing is contacted
    gpath._is_tf_installed.cache_clear()
    assert epath.Path("gs://bucket/run")._backend is backend.tf_backend
    assert paths.stored_path("gs://bucket/run")._backend is backend.fsspec_backend
