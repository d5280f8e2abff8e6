"""The benchmark: jaxslide beside its peers, its features beside each other, and start-up."""

import argparse

import features
import peers
import startup

PARTS = {"peers": peers, "features": features, "startup": startup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a hub id or a Hugging Face folder")
    add("--gguf", help="the same weights as GGUF, for llama.cpp (with llama-server on the PATH)")
    add("--gemma-python", help="a Python that has DeepMind's gemma; the model must be a folder")
    add("--other-python", help="a Python that has jaxslide with another version of JAX")
    add("--draft", help="the draft model (default: the model's own int4 copy)")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--cases", nargs="+", choices=peers.CASES, default=list(peers.CASES))
    add("--engines", default="", metavar="REGEX", help="only those whose name matches this")
    add("--repeats", type=int, default=3)
    add("--chart", metavar="FILE", help="draw the comparison with peers")
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part].compare(args)


if __name__ == "__main__":
    main()
