"""The full-size tower and projector on one image, with random weights, beside transformers."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import Process, header, row, spread

PIXELS = np.random.default_rng(0).uniform(-1, 1, (1, 3, 896, 896)).astype(np.float32)


class Transformers:
    def __init__(self, folder: str, layers: int) -> None:
        import torch
        from transformers import Gemma3Config, Gemma3ForConditionalGeneration, logging

        logging.disable_progress_bar()
        tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
        tower |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
        text = {
            "hidden_size": 2560,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "vocab_size": 8,
        }
        config = Gemma3Config(text_config=text, vision_config=tower | {"num_hidden_layers": layers})
        torch.manual_seed(0)
        self.torch, self.model = torch, Gemma3ForConditionalGeneration(config).eval()
        for weight in self.model.model.multi_modal_projector.parameters():  # these begin as zeros
            torch.nn.init.normal_(weight, std=0.02)
        self.model.save_pretrained(folder)

    def encode(self, path: str) -> None:
        with self.torch.no_grad():
            out = self.model.model.get_image_features(self.torch.tensor(PIXELS))
        np.save(path, out.pooler_output[0].numpy())


class Jaxslide:
    def __init__(self, folder: str) -> None:
        import jaxslide

        self.model = jaxslide.load(folder, dtype="float32", vision=True)

    def encode(self, path: str) -> None:
        from jaxslide.model.vision import encode_images

        np.save(path, encode_images(self.model.vision, PIXELS, None)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--repeats", type=int, default=2, help="the first includes compiling")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(Transformers, folder, args.layers) as theirs,
    ):
        theirs("wait")
        with Process(Jaxslide, folder) as ours:
            ours("wait")
            engines = {"jaxslide": ours, "transformers": theirs}
            turns = [
                [call("encode", f"{folder}/{name}.npy") for name, call in engines.items()]
                for _ in range(args.repeats)
            ]
        a, b = (np.load(Path(folder, f"{name}.npy")) for name in engines)
    header("Engine", "Seconds for an image", "Peak, GB")
    for name, runs in zip(engines, zip(*turns, strict=True), strict=True):
        row(name, spread([run.seconds for run in runs]), f"{runs[-1].peak_gigabytes:.1f}")
    print(f"\nLargest difference {abs(a - b).max():.1e}, in values of up to {abs(b).max():.1f}")


if __name__ == "__main__":
    main()
