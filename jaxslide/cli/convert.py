"""`jaxslide convert`: writes a checkpoint in another format."""

import argparse

from jaxslide.checkpoints.convert import convert
from jaxslide.cli.setup import chosen_tokenizer
from jaxslide.core.terminal import notice, size


def run(args: argparse.Namespace) -> None:
    has_other_tokenizer = args.tokenizer or args.chat_template
    tensors = convert(
        args.source,
        args.destination,
        format=args.to,
        adapter=args.adapter,
        force_adapter=args.force_adapter,
        dtype=args.dtype,
        quantize=args.quantize,
        tokenizer=chosen_tokenizer(args, args.source) if has_other_tokenizer else None,
        overwrite=args.overwrite,
        verify=args.verify,
    )
    total = size(sum(tensor.nbytes for tensor in tensors.values()))
    done = "Wrote and verified" if args.verify else "Wrote"
    notice(f"{done} {len(tensors)} tensors ({total}) in {args.destination}.")
