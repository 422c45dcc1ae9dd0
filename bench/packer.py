"""Times the packer against sorting and padding, and a model on prompts of mixed lengths.

"lists" goes from Python lists of ids to left-padded ids, masks and positions, in batches of 32.
"model" continues 16 prompts by 16 tokens in float32; transformers gets them sorted, in batches of
the same size. Nothing is timed unless every prompt comes back whole, or with stock's tokens.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import nf4fuse
from harness import command, models, peers
from harness.prompts import Prompts, ragged
from harness.results import Entry, Row, race

BATCH_SIZE = 32
MODEL_PROMPTS = 16
NEW_TOKENS = 16
_VOCABULARY = 49152
Batches = list[tuple[Tensor, Tensor, Tensor, list[int]]]  # ids, mask, positions, prompts' indices


def sorted_chunks(prompts: Prompts, size: int) -> Iterator[tuple[Prompts, list[int]]]:
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        yield [prompts[index] for index in indices], indices


def with_pack(prompts: Prompts) -> Batches:
    packed = nf4fuse.pack(prompts, micro_batch_size=BATCH_SIZE)
    return [(b.input_ids, b.attention_mask, b.position_ids, b.indices) for b in packed]


def with_pad_sequence(prompts: Prompts, size: int = BATCH_SIZE) -> Batches:
    """Both peers go through NumPy, which is their faster form."""
    batches = []
    for chunk, indices in sorted_chunks(prompts, size):
        tensors = [torch.from_numpy(np.fromiter(ids, np.int64, len(ids))) for ids in chunk]
        ids = pad_sequence(tensors, batch_first=True, padding_side="left")
        pads = torch.tensor([[ids.shape[1] - len(prompt)] for prompt in chunk])
        places = torch.arange(ids.shape[1]) - pads
        batches.append((ids, (places >= 0).long(), places.clamp_(min=0), indices))
    return batches


def with_tokenizer(prompts: Prompts, tokenizer: Any) -> Batches:
    batches = []
    for chunk, indices in sorted_chunks(prompts, BATCH_SIZE):
        padded = tokenizer.pad({"input_ids": chunk}, return_tensors="np", padding_side="left")
        ids, mask = (torch.as_tensor(padded[key]) for key in ("input_ids", "attention_mask"))
        batches.append((ids, mask, mask.cumsum(1).sub_(1).clamp_(min=0), indices))
    return batches


def check(name: str, prompts: Prompts, batches: Batches) -> None:
    """Raises ArithmeticError unless every prompt is there once, with its mask and positions."""
    found = []
    for ids, mask, positions, indices in batches:
        if not torch.equal(positions, (mask.cumsum(1) - 1).clamp(min=0)):
            raise ArithmeticError(f"{name} has wrong positions")
        sequences = zip(indices, ids.numpy(), mask.bool().numpy(), strict=False)  # less fillers
        found += [(index, padded[is_real].tolist()) for index, padded, is_real in sequences]
    if sorted(found) != list(enumerate(prompts)):
        raise ArithmeticError(f"{name} has lost or changed a prompt")


def race_lists(count: int, seconds: float) -> list[Row]:
    padders: dict[str, Callable[[Prompts], Batches]] = {
        "nf4fuse": with_pack,
        "pad_sequence": with_pad_sequence,
    }
    if peers.are_installed("transformers"):
        import tokenizers
        import transformers

        words = tokenizers.models.WordLevel({"<pad>": 0}, "<pad>")  # padding reads no vocabulary
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>"
        )
        padders["tokenizer.pad"] = functools.partial(with_tokenizer, tokenizer=tokenizer)
    prompts = ragged(_VOCABULARY, count, median=72)
    entries = []
    for name, pad in padders.items():
        check(name, prompts, pad(prompts))
        entries.append(Entry(name, [functools.partial(pad, prompts)]))
    return race(entries, sum(map(len, prompts)), torch.device("cpu"), seconds)


def generate_ours(model: Any, prompts: Prompts, size: int) -> Prompts:
    options = {"micro_batch_size": size, "max_new_tokens": NEW_TOKENS, "draft_tokens": 0}
    return [each.tokens for each in nf4fuse.generate(model, None, prompts, **options)]


def generate_sorted(model: Any, prompts: Prompts, size: int) -> Prompts:
    found = {}
    for ids, mask, _, indices in with_pad_sequence(prompts, size):
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        out = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), **options)
        found.update(zip(indices, out[:, ids.shape[1] :].tolist(), strict=True))
    return [found[index] for index in range(len(prompts))]


def race_model(stock: Any, size: int, seconds: float) -> list[Row]:
    prompts = ragged(stock.config.vocab_size, MODEL_PROMPTS, median=24)
    ours = functools.partial(generate_ours, models.patched(stock), prompts, size)
    # In eval mode bitsandbytes may compute in bfloat16, and then choose other tokens.
    if ours() != generate_sorted(models.dense(stock), prompts, size):
        raise ArithmeticError(f"nf4fuse.generate differs from transformers' at size {size}")
    theirs = functools.partial(generate_sorted, models.bitsandbytes(stock), prompts, size)
    entries = [Entry("nf4fuse", [ours]), Entry("bitsandbytes float32", [theirs])]
    return race(entries, MODEL_PROMPTS * NEW_TOKENS, stock.device, seconds)


def main() -> None:
    parser = command.parser(__doc__, seconds=5)
    add = parser.add_argument
    add("--parts", nargs="+", choices=["lists", "model"], default=["lists", "model"])
    add("--prompts", nargs="+", type=command.count, default=[10_000, 100_000], metavar="N")
    add("--sizes", nargs="+", type=command.count, default=[4, 16], help="of micro-batches")
    add("--model", default=command.SMALL_MODEL)
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    if "lists" in args.parts:
        for count in args.prompts:
            results.add(
                race_lists(count, args.seconds), "lists of ids", "int64", f"{count:,} prompts"
            )
    if "model" in args.parts and peers.are_installed("transformers", "accelerate", "bitsandbytes"):
        source = models.Source(args.model, is_random=False)
        stock = source.stock("float32", device)
        for size in args.sizes:
            rows = race_model(stock, size, args.seconds)
            results.add(rows, source.title, "float32", f"micro-batches of {size}")


if __name__ == "__main__":
    main()
