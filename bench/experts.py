"""Times the blocks of a mixture of NF4 experts on a CPU, beside dense ones and llama.cpp.

Times are per block. Weights and tokens are random, so tokens spread over the experts. Dense is
transformers on the same decoded weights. "error" is the RMS distance from its log-probabilities,
over their spread, or in training from its gradients, over their RMS. Training is an AdamW step on
one block, with LoRAs on attention and on the experts.
"""

import argparse
import contextlib
import copy
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nf4fuse
from harness import command, models, peers
from harness.command import count
from harness.results import Entry, Row, error_of, race
from nf4fuse.hf.experts import stack_names

_PARTS = ["inference", "training"]
_VOCABULARY = 1024  # so that the head costs next to nothing
_CHECKED_TOKENS = 32
_LIMIT = 0.15
_GRADIENTS_LIMIT = 0.3  # rounding changes some tokens' choice of experts
_CPU = torch.device("cpu")


def patched_and_dense(source: models.Source) -> tuple[Any, Any]:
    stock = source.stock("bfloat16", _CPU)
    for module in stock.modules():
        if stack_names(module):  # or the experts would add too little for a wrong result to show
            module.gate_up_proj.quant_state.absmax *= 4
    return models.patched(stock), models.dense(stock)


def logprobs_error(ours: Any, dense: Any) -> float:
    ids = torch.randint(_VOCABULARY, (_CHECKED_TOKENS,))
    (scored,) = nf4fuse.score(ours, None, [ids.tolist()])
    exact = dense(ids[None]).logits[0, :-1].double().log_softmax(1)[range(len(ids) - 1), ids[1:]]
    mean = exact.mean()
    return error_of("nf4fuse", torch.tensor(scored.logprobs) - mean, exact - mean, _LIMIT)


def run_dense(model: Any, implementation: str, pieces: list[Tensor]) -> None:
    model.set_experts_implementation(implementation)
    cache = None
    for piece in pieces:
        cache = model(piece, past_key_values=cache, use_cache=True).past_key_values


def run_llama_cpp(context: Any, pieces: list[Tensor]) -> None:
    context.clear()
    for piece in pieces:
        context.step(piece.tolist(), all_logits=True)


def contenders(
    ours: Any, dense: Any, contexts: dict[str, Any], tokens: int, steps: int
) -> dict[str, Callable[[], object]]:
    """All compute every token's logits, or the last block would skip its experts."""
    pieces = [torch.randint(_VOCABULARY, (1, tokens)) for _ in range(steps)]
    implementations = ["eager", "grouped_mm"]
    if tokens == 1:
        at_random = {"max_new_tokens": steps, "temperature": 100.0, "draft_tokens": 0}
        calls = {"nf4fuse": functools.partial(nf4fuse.generate, ours, None, [[1]], **at_random)}
        implementations.append("batched_mm")  # it copies an expert for each of its tokens
    else:
        prompt = [*pieces[0][0].tolist(), 0]
        calls = {"nf4fuse": functools.partial(nf4fuse.score, ours, None, [prompt])}
    for name in implementations:
        calls[f"dense bfloat16, {name}"] = functools.partial(run_dense, dense, name, pieces)
    for name, context in contexts.items():
        calls[name] = functools.partial(run_llama_cpp, context, pieces)
    return calls


@torch.no_grad()
def inference(source: models.Source, args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    ours, dense = patched_and_dense(source)
    error = logprobs_error(ours, dense)
    blocks = ours.config.num_hidden_layers
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contexts = {}
        if peers.has_llama_cpp(ours.config, _CPU, is_random=True):
            from harness.llama_cpp_peer import opened, write_files

            for name, path in write_files(Path(folder), ours.config).items():
                contexts[name] = stack.enter_context(opened(path, max(args.steps, args.prefill)))
        works = ("decode, batch 1", 1, args.steps), (f"prefill of {args.prefill}", args.prefill, 1)
        for work, tokens, steps in works:
            entries = [
                Entry(name, [call], 0, error if name == "nf4fuse" else None, blocks * steps)
                for name, call in contenders(ours, dense, contexts, tokens, steps).items()
            ]
            yield work, race(entries, tokens, _CPU, args.seconds)


def with_loras(model: Any) -> Any:
    """Every model gets the same factors. Neither is zero, so that each has a gradient."""
    import peft

    warnings.filterwarnings("ignore", module="peft")
    config = peft.LoraConfig(
        r=16,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    tuned = peft.get_peft_model(model, config).train()
    torch.manual_seed(0)
    for factor in trained(tuned):
        factor.data.normal_(std=0.01)
    return tuned


def trained(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_step(model: Any, optimizer: Any, ids: Tensor) -> None:
    optimizer.zero_grad()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()


def training(source: models.Source, args: argparse.Namespace) -> list[Row]:
    ours, dense = patched_and_dense(source)
    # "eager" makes a gradient of the whole stack for each expert.
    dense.set_experts_implementation("grouped_mm")
    tuned = {"nf4fuse": ours, "dense float32": copy.deepcopy(dense).float()}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # or one such step takes minutes
        tuned["dense bfloat16"] = dense
    ids = torch.randint(_VOCABULARY, (1, args.tokens))
    entries = []
    gradients = []
    for name, model in tuned.items():
        model = with_loras(model)
        # With no learning rate the work is the same, and the models stay alike.
        optimizer = torch.optim.AdamW(trained(model), lr=0.0, fused=True)
        step = functools.partial(train_step, model, optimizer, ids)
        step()  # the first one makes the optimizer's state
        gradients.append(torch.cat([each.grad.flatten() for each in trained(model)]))
        entries.append(Entry(name, [step]))
    error = error_of("nf4fuse", gradients[0], gradients[1], _GRADIENTS_LIMIT)
    entries[0] = entries[0]._replace(error=error)
    return race(entries, args.tokens, _CPU, args.seconds)


def main() -> None:
    parser = command.parser(__doc__, seconds=5, cpu_only=True)
    add = parser.add_argument
    add("model", nargs="?", default=str(command.CONFIGS / "Qwen3-30B-A3B"), help="its config")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add("--blocks", type=count, default=4, help="in inference; default: 4, which takes 12 GB")
    add("--steps", type=count, default=32, help="of decode in a call; default: 32")
    add("--prefill", type=count, default=256, help="tokens; default: 256")
    add("--tokens", type=count, default=512, help="of a training step; default: 512")
    args = parser.parse_args()
    source = models.Source(args.model, True, args.blocks, _VOCABULARY)
    _, results = command.start(args, __doc__)
    if "inference" in args.parts:
        for work, rows in inference(source, args):
            results.add(rows, source.title, "bfloat16", work)
    if "training" in args.parts:
        source = source._replace(blocks=1)
        results.add(
            training(source, args), source.title, "bfloat16", f"SFT on {args.tokens} tokens"
        )


if __name__ == "__main__":
    main()
