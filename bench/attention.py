"""Times the attention kernel against torch's SDPA, and the whole layer against the stock module.

"our lead" is how many times faster the first row is than that row; under 1 is a loss. "error" is
the RMS error against float64, over the output's RMS. GB/s counts the cache and the NF4 weights.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Iterator

import torch

import attention_kernel
import command
import results
from contenders import NAMES, usual_dtype


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=0.3)
    shapes, parts = list(attention_kernel.HEADS), ["kernel", "layer"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument(
        "--cached",
        nargs="*",
        type=int,
        default=[128, 1024, 8192],
        metavar="N",
        help="cached tokens in decode; default: 128 1024 8192",
    )
    parser.add_argument(
        "--prefill", nargs="*", type=int, default=[128, 1024], metavar="N", help="default: 128 1024"
    )
    args = command.parse(parser)
    if (least := min([*args.cached, *args.prefill], default=1)) < 1:
        parser.error(f"--cached and --prefill must be positive, got {least}")
    return args


def races(
    args: argparse.Namespace, device: torch.device
) -> Iterator[tuple[str, str, int, int, list[results.Entry]]]:
    """The part, the shape, the new tokens, all tokens, and the contenders."""
    cases = [*((1, cached + 1) for cached in args.cached), *((T, T) for T in args.prefill)]
    if "kernel" in args.parts:
        dtypes = [usual_dtype(device), *([torch.bfloat16] if device.type == "cpu" else [])]
        for dtype, name, (T, S) in itertools.product(dtypes, args.shapes, cases):
            entries = attention_kernel.entries(attention_kernel.HEADS[name], T, S, dtype, device)
            yield f"kernel, {NAMES[dtype]}", name, T, S, entries
    if "layer" in args.parts:
        if not all(map(importlib.util.find_spec, ("transformers", "bitsandbytes"))):
            print("\nThe layer is skipped: pip install 'nf4fuse[hf]'")
            return
        import attention_layer

        for name, (T, S) in itertools.product(args.shapes, cases):
            yield (
                "layer",
                name,
                T,
                S,
                attention_layer.entries(attention_layer.CONFIGS[name], T, S, device),
            )


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    device, machine = command.start(args, __doc__)
    rows = []
    for part, name, T, S, entries in races(args, device):
        # A layer's cache moves on between calls, which a graph would freeze.
        modes = ["eager", "graph"] if device.type == "cuda" and part != "layer" else ["eager"]
        found = results.race(entries, T, device, args.seconds, modes)
        results.show(f"{name} {part}, {S - T} cached", found)
        rows += [{"part": part, "shape": name, "cached": S - T, **row} for row in found]
        if args.json:  # as we go, so that a run that is cut short keeps what it has
            results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
