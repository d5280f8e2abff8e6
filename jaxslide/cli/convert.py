"""`jaxslide convert`."""

import argparse

from jaxslide.checkpoints.convert import convert
from jaxslide.cli.terminal import notice, size


def run(args: argparse.Namespace) -> None:
    tensors = convert(
        args.source,
        args.destination,
        format=args.to,
        adapter=args.adapter,
        dtype=args.dtype,
        quantize=args.quantize,
        overwrite=args.overwrite,
        verify=args.verify,
    )
    total = size(sum(tensor.nbytes for tensor in tensors.values()))
    done = "Wrote and verified" if args.verify else "Wrote"
    notice(f"{done} {len(tensors)} tensors ({total}) in {args.destination}.")
