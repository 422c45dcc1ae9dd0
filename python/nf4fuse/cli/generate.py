"""`nf4fuse generate`: streams the greedy continuation of each prompt."""

import argparse
import sys
import time
from typing import Any

import torch

from .. import backends
from ..hf.patching import is_patched
from . import model as model_arguments

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len")
_DEFAULT_CONTEXT = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_arguments(parser)
    parser.add_argument(
        "--prompt", required=True, action="extend", nargs="+", metavar="TEXT", help="one or more"
    )
    parser.add_argument("--chat", action="store_true", help="send each as a user's chat message")
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be positive, got {args.max_new_tokens}")
    tokenizer = model_arguments.load_tokenizer(args)
    prompts = [_encode(tokenizer, text, args.chat) for text in args.prompt]
    model = model_arguments.load_model(args)
    _check_fit(model, prompts, args.max_new_tokens)
    _keep_only_the_end_tokens(model)
    for tokens in prompts:
        _continue(model, tokenizer, tokens, args.max_new_tokens)


def _check_fit(model: Any, prompts: list[list[int]], max_new_tokens: int) -> None:
    model_arguments.check_vocabulary(model, max(map(max, prompts)))
    limits = (getattr(model.config, name, None) for name in _CONTEXT_NAMES)
    context = next(filter(None, limits), _DEFAULT_CONTEXT)
    longest = max(map(len, prompts))
    if longest + max_new_tokens > context:
        raise ValueError(
            f"a prompt of {longest} tokens and --max-new-tokens {max_new_tokens} "
            f"exceed the model's context length of {context}"
        )


def _keep_only_the_end_tokens(model: Any) -> None:
    """A checkpoint's own settings may ask for sampling, penalties or several sequences."""
    from transformers import GenerationConfig

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    base.generation_config = GenerationConfig(eos_token_id=base.generation_config.eos_token_id)


def _encode(tokenizer: Any, text: str, chat: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"--prompt must be valid UTF-8, got {text!r}") from None
    if chat:
        if not tokenizer.chat_template:
            raise ValueError(f"--chat needs a chat template, and {tokenizer.name_or_path} has none")
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    tokens: list[int] = tokenizer(text, add_special_tokens=not chat).input_ids
    if not tokens:
        raise ValueError(f"--prompt must hold at least one token, got {text!r}")
    return tokens


def _continue(model: Any, tokenizer: Any, prompt: list[int], max_new_tokens: int) -> None:
    from transformers import TextStreamer

    times: list[float] = []  # of the prompt, then of each new token

    class Streamer(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

    input_ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode():
        model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_new_tokens,
            pad_token_id=tokenizer.eos_token_id,
            streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
    count = len(times) - 1
    # The first token's time is the prompt's, so it counts only where it is alone.
    steps = times[1:] if count > 1 else times
    rate = (len(steps) - 1) / (steps[-1] - steps[0])
    kernels = backends.describe(input_ids.to(model.dtype)) if is_patched(model) else "stock"
    print(
        f"{count} tokens, {rate:.1f} tokens/s; prompt of {len(prompt)} in "
        f"{times[1] - times[0]:.2f} s; kernels: {kernels}",
        file=sys.stderr,
    )
