"""Times the NF4 quantizer beside bitsandbytes', on the seven weights of one random block.

A "token" here is a million weights. Nothing is timed unless both give the same bytes and scales.
"""

import functools
from typing import Any

import torch

from harness import command, models
from harness.results import Entry, race
from nf4fuse.hf.experts import quantize_parameter


def block_weights(config: Any) -> list[torch.Tensor]:
    hidden = config.hidden_size
    keys = hidden // config.num_attention_heads * config.num_key_value_heads
    inner = config.intermediate_size
    shapes = [(hidden, hidden), (keys, hidden)] * 2 + [(inner, hidden)] * 2 + [(hidden, inner)]
    return [torch.randn(shape).bfloat16() / 50 for shape in shapes]


def ours(weights: list[torch.Tensor], nests: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    made = [quantize_parameter(each, nests) for each in weights]
    return [(each.data, each.quant_state.absmax) for each in made]


def stock(weights: list[torch.Tensor], nests: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    from bitsandbytes.functional import quantize_4bit

    made = [quantize_4bit(each, compress_statistics=nests, quant_type="nf4") for each in weights]
    return [(packed, state.absmax) for packed, state in made]


def main() -> None:
    parser = command.parser(__doc__, seconds=2, cpu_only=True)
    parser.add_argument("model", nargs="?", default=str(command.CONFIGS / "Llama-3-8B"))
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    source = models.Source(args.model, is_random=True, blocks=1)
    weights = block_weights(source.config())
    millions = max(1, round(sum(each.numel() for each in weights) / 1e6))
    size = sum(each.nbytes for each in weights)
    for work, nests in (("plain scales", False), ("nested scales", True)):
        calls = {
            "nf4fuse": functools.partial(ours, weights, nests),
            "bitsandbytes": functools.partial(stock, weights, nests),
        }
        for pair in zip(*(call() for call in calls.values()), strict=True):
            if not all(map(torch.equal, *pair)):
                raise ArithmeticError("nf4fuse gives other bytes than bitsandbytes")
        entries = [Entry(name, [call], size) for name, call in calls.items()]
        results.add(race(entries, millions, device, args.seconds), source.title, "bfloat16", work)


if __name__ == "__main__":
    main()
