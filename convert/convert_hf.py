"""Hugging Face to Orbax: python convert/convert_hf.py SRC DST"""

import sys

from jaxslide.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
