"""jaxslide beside llama.cpp at a published size, with random weights in each narrow precision."""

import argparse
import contextlib
import math
import statistics
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from engines import RandomJaxslide
from harness import Process, header, row, spread
from peers import Case, Engine, race, serve

from jaxslide.checkpoints.checkpoint import expected_tensors
from jaxslide.core.config import SIZES, Config, layer_configs

CASES = [
    Case("Decode, batch 1", 1, 4, 32),
    Case("Decode, batch 8", 8, 2, 16),
    Case("Prefill, 512", 1, 512, 1),
]
KINDS = gguf.GGMLQuantizationType
PAIRS = {"bfloat16": KINDS.BF16, "int8": KINDS.Q8_0, "int4": KINDS.Q4_0}


def write_gguf(path: Path, config: Config, kind: KINDS) -> None:
    layer = layer_configs(config)[0]  # all of them have the same sizes
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(layer.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(layer.num_attention_heads)
    writer.add_head_count_kv(layer.num_key_value_heads)
    writer.add_key_length(layer.head_dim)
    writer.add_value_length(layer.head_dim)
    writer.add_sliding_window(config.sliding_window)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<0x0A>", *(f"t{i}" for i in range(1, config.vocab_size))])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, config.num_hidden_layers)
    floats = np.random.default_rng(0).normal(0, 0.02, (1021, 1024)).astype(np.float32)
    for name, tensor in expected_tensors(config).items():
        shape = tensor.shape
        stored = names.get_name(f"model.{name}", try_suffixes=[".weight"])
        if len(shape) == 1:
            writer.add_tensor(stored, np.ones(shape, np.float32))
            continue
        own = KINDS.Q8_0 if kind == KINDS.Q4_0 and "embed" in name else kind  # as in jaxslide
        in_bytes = gguf.quants.quant_shape_to_byte_shape(shape, own)
        blocks = np.resize(gguf.quants.quantize(floats, own), math.prod(in_bytes))
        writer.add_tensor(stored, blocks.reshape(in_bytes), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(size: str, precision: str, file: Path, repeats: int) -> None:
    with Process(RandomJaxslide, size, precision) as call:
        engines = [
            Engine("jaxslide", 0, lambda case: contextlib.nullcontext(call), True, ()),
            Engine("llama.cpp", 0, partial(serve, str(file)), False, ()),
        ]
        for case in CASES:
            ids = np.random.default_rng(0).integers(3, 30000, case[1:3]).tolist()
            results = race(case, ids, engines, repeats).values()
            ours, theirs = ([case.tokens / run.seconds for run in runs[1:]] for runs in results)
            ratio = statistics.median(ours) / statistics.median(theirs)
            row(size, precision, case.name, spread(ours), spread(theirs), f"{ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--precisions", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    header("Size", "Precision", "Case", "jaxslide, tokens/s", "llama.cpp, tokens/s", "Ratio")
    for precision in args.precisions:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch) / "random.gguf"
            write_gguf(file, SIZES[args.size], PAIRS[precision])
            compare(args.size, precision, file, args.repeats)


if __name__ == "__main__":
    main()
