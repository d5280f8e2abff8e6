"""The peak memory of converting and loading a synthetic 4B checkpoint. Needs 16 GB of disk."""

import shutil
import tempfile
import time
from pathlib import Path

from harness import Process, header, row


class Steps:
    def synthesize(self, name: str) -> tuple[int, int]:
        import jax.numpy as jnp
        import numpy as np

        from jaxslide.checkpoints.formats import hf, hf_config
        from jaxslide.model.weights import abstract_params
        from jaxslide.storage.folders import claim
        from jaxslide.storage.hosts import Hosts
        from jaxslide.storage.paths import write_json
        from jaxslide.storage.tensors import Tensor
        from jaxslide.storage.trees import named_leaves

        sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
        settings = {"model_type": "gemma3_text", "sliding_window": 1024, **sizes}
        shapes = abstract_params(hf_config.parse_config(settings), jnp.dtype("bfloat16"))
        noise = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(jnp.bfloat16)
        tensors = {
            name: Tensor(leaf.shape, leaf.dtype, lambda shape=leaf.shape: np.resize(noise, shape))
            for name, leaf in named_leaves(shapes).items()
        }
        hf.SHARD_BYTES = 5 * 10**9  # as published
        with claim(name, lambda folder: None, Hosts()) as destination:
            hf.write_weights(destination, tensors)
            destination.add(lambda folder: write_json(folder / "config.json", settings))
            destination.commit((), last="config.json")
        sizes = [tensor.nbytes for tensor in tensors.values()]
        return sum(sizes), max(sizes)

    def convert(self, *arguments: str) -> None:
        from jaxslide.cli.main import main

        assert main(["convert", *arguments]) == 0

    def load(self, folder: str) -> None:
        import jax

        import jaxslide

        jax.block_until_ready(jaxslide.load(folder, dtype="bfloat16"))

    def time_checksums(self, folder: str) -> tuple[float, float, float]:
        """The seconds of a load, of its checksums, and of a load of version 1, which has none."""
        from jaxslide.storage import checksums
        from jaxslide.storage.paths import read_json, write_json

        checksum, spent = checksums.checksum, []

        def timed(*arguments: object) -> int:
            start = time.perf_counter()
            value = checksum(*arguments)
            spent.append(time.perf_counter() - start)
            return value

        def load_with(manifest: dict) -> tuple[float, float]:
            write_json(path, manifest)
            spent.clear()
            start = time.perf_counter()
            self.load(folder)
            return time.perf_counter() - start, sum(spent)

        checksums.checksum, path = timed, Path(folder, "jaxslide.json")
        manifest = read_json(path)
        older = manifest | {"version": 1, "checksums": {}}
        without, with_them = zip(
            *((load_with(older), load_with(manifest)) for _ in range(5)), strict=True
        )
        return *min(with_them), min(without)[0]


def measure(name: str, *request: object) -> None:
    with Process(Steps) as call:
        seconds, _, peak = call(*map(str, request))
    row(name, f"{peak:.2f}", f"{seconds:.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        hf, orbax = Path(scratch, "hf"), Path(scratch, "orbax")
        with Process(Steps) as call:
            total, largest = call("synthesize", str(hf)).result
        print(f"Weights {total / 1e9:.2f} GB, largest tensor {largest / 1e9:.2f} GB")
        header("Step", "Peak, GB", "Seconds")
        measure("Hugging Face to Orbax", "convert", hf, orbax, "--verify")
        measure("load Hugging Face", "load", hf)
        shutil.rmtree(hf)
        measure("Orbax to Hugging Face", "convert", orbax, hf, "--to=hf")
        measure("load Orbax", "load", orbax)
        with Process(Steps) as call:
            seconds, checking, older = call("time_checksums", str(orbax)).result
        print(f"A load takes {seconds:.2f} s, {checking:.2f} s of it for checksums")
        print(f"A load of version 1 takes {older:.2f} s")


if __name__ == "__main__":
    main()
