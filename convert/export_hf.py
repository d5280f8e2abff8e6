"""Orbax to Hugging Face: python convert/export_hf.py SRC DST"""

import sys

from jaxslide.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--to", "hf", *sys.argv[1:]]))
