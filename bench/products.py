"""Times the four products of a Llama-3-8B block on Triton, against bitsandbytes and dense weights.

Each has what a block does around it: the norm and rotary, the norm and the gate, or the residual.
"error" is the RMS error against float64, over the output's RMS. GB/s counts the contender's own
weights.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness import block_products, command
from harness.block_products import Inputs, Product, dense_layer, merged
from harness.machine import DTYPE_NAMES, usual_dtype
from harness.results import ERROR_LIMITS, Entry, error_of, race
from harness.timing import cold_copies
from nf4fuse import NF4Weight
from nf4fuse.hf.weights.synthetic import linear4bit
from nf4fuse.kernels import backend

Function = Callable[[Inputs], Sequence[Tensor]]


def ours(product: Product, weights: list[NF4Weight]) -> Function:
    op = product.op(weights)
    program = backend.prepare([op], list(product.inputs(1)), op.outs)

    def run(inputs: Inputs) -> Sequence[Tensor]:
        program.run(tuple(inputs.values()), outputs := product.outputs(inputs["x"].shape[1]))
        return outputs

    return run


def peers(product: Product, weights: list[NF4Weight]) -> dict[str, Function]:
    whole, dtype = merged(weights), product.dtype
    layers = {f"dense {DTYPE_NAMES[dtype]}": [dense_layer(whole.dequantize(dtype))]}
    if importlib.util.find_spec("bitsandbytes"):
        layers["bitsandbytes"] = [linear4bit(weight, dtype) for weight in weights]
        if weights[1:]:
            layers["bitsandbytes merged"] = [linear4bit(whole, dtype)]
    return {name: functools.partial(product.unfused, own) for name, own in layers.items()}


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__, seconds=0.05)
    counts = [1, 4, 8, 16, 32, 64, 256, 1024]
    parser.add_argument(
        "--tokens", nargs="+", type=command.count, default=counts, help=f"default: {counts}"
    )
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    sizes = block_products.LLAMA_3_8B
    modes = ["eager", "graph"]
    if command.is_rehearsal(parser, device):
        sizes = block_products.REHEARSAL
        modes = ["eager"]
        args.tokens = [1]
    for name in block_products.NAMES:
        product = Product(name, sizes, usual_dtype(device), device)
        count = cold_copies(product.nf4_bytes, device) if device.type == "cuda" else 1
        copies = [product.weights() for _ in range(count)]
        functions = [{"nf4fuse": ours(product, w), **peers(product, w)} for w in copies]
        for tokens in args.tokens:
            inputs = product.inputs(tokens)
            exact = product.exact(copies[0], inputs)
            entries = []
            for contender in functions[0]:
                calls = [functools.partial(own[contender], inputs) for own in functions]
                output = torch.cat(list(calls[0]()), 2)
                error = error_of(contender, output, exact, ERROR_LIMITS[product.dtype])
                size = product.nf4_bytes * (32 / 9 if "dense" in contender else 1)
                entries.append(Entry(contender, calls, int(size), error))
            rows = race(entries, tokens, device, args.seconds, modes)
            work = f"{name}, {tokens} token{'s' * (tokens > 1)}"
            results.add(rows, "Llama-3-8B", DTYPE_NAMES[product.dtype], work)


if __name__ == "__main__":
    main()
