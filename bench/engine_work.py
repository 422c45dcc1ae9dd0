"""A contender of engine.py: it reads the name of some work, does it, and prints the measurement.

It calls nothing of nf4fuse's that an older build lacks.
"""

import contextlib
import functools
import itertools
import json
import math
import operator
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import nf4fuse
import stub_driver
from resident import reset_peak, resident

Work = dict[str, Callable[[], tuple[float, str, Any]]]  # a measurement, its unit and a result
Generate = Callable[[Any, int, int], Any]  # given a model, the rows and the new tokens

PARTS = ["cpu", "python", "choices", "triton", "memory"]
TIMED = ["cpu", "triton"]
_REQUEST = "Write a long story about a lighthouse keeper who finds a map."
_PROMPT, _NEW = [*range(1000, 1016)], 64
# These prompts make a model loop, which would flatter drafts.
_NO_DRAFTS = {"draft_tokens": 0} if "draft_tokens" in nf4fuse.generate.__kwdefaults__ else {}
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 256}
_SMALL |= {"num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 8200}
_SMALL |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": None}
_FAMILIES = {
    "llama": {}, "mistral": {"sliding_window": 4096}, "qwen2": {}, "qwen3": {}, "gemma2": {},
    "gemma3_text": {}, "phi": {}, "phi3": {}, "gptj": {}, "gpt_neox": {},
    "falcon": {"alibi": True, "head_dim": None}, "bloom": {}, "mpt": {"max_seq_len": 8200},
}  # fmt: skip


def cpu(name: str) -> Work:
    """The work of `generate` on a CPU, with a LoRA and without.

    The model has the checkpoint's dtype. The LoRA's matrices are float32, as PEFT makes them.
    """
    import peft
    from transformers import AutoTokenizer

    plain, adapted = (nf4fuse.load(name, device_map="cpu") for _ in range(2))
    torch.manual_seed(0)
    adapted = peft.get_peft_model(adapted, peft.LoraConfig(r=8, target_modules="all-linear")).eval()
    for model in (plain, adapted):
        model.generation_config.eos_token_id = None

    def generate(model: Any, rows: int, new: int, is_compared: bool = True) -> Any:
        made, seconds = _timed(lambda: _generate(model, rows, new))
        return 1e3 * seconds / (rows * new), "ms a token", made if is_compared else None

    chat = [{"role": "user", "content": _REQUEST}]
    tokenizer = AutoTokenizer.from_pretrained(name)
    story = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids

    def ours(new: int) -> list[int]:
        return nf4fuse.generate(plain, None, [story], max_new_tokens=new)[0].tokens

    def its_own(new: int, model: Any = plain, **options: Any) -> Any:
        ids = torch.tensor([story])
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": new}
        made = model.generate(input_ids=ids, **options)
        return made[0, len(story) :].tolist()

    def telling(call: Callable[[int], Any]) -> Any:
        made, seconds = _timed(lambda: call(_NEW))
        return 1e3 * seconds / _NEW, "ms a token", made

    def samples() -> Any:
        torch.manual_seed(0)
        _, seconds = _timed(lambda: its_own(_NEW, adapted, do_sample=True, num_return_sequences=8))
        return 1e3 * seconds / (8 * _NEW), "ms a token", None

    def getting_ready(call: Callable[[int], Any]) -> Any:
        call(1)
        with _watching_programs(lambda _: time.perf_counter()) as times:
            start = time.perf_counter()
            call(1)
        return 1e3 * (times[0] - start), "ms", None

    def forward(tokens: int, steps: int) -> Any:
        cache, ids = plain(torch.tensor([_PROMPT])).past_key_values, torch.tensor([_PROMPT * 8])
        step = functools.partial(plain, ids[:, :tokens], past_key_values=cache, logits_to_keep=1)
        outputs, seconds = _timed(lambda: [step() for _ in range(steps)])
        return 1e3 * seconds / steps, "ms a step", outputs[-1].logits.sum().item()

    return {
        "generate": lambda: generate(plain, 1, _NEW),
        "generate with a rank-8 LoRA": lambda: generate(adapted, 1, _NEW, is_compared=False),
        "generate, 8 prompts": lambda: generate(plain, 8, _NEW // 4),
        "generate, one new token": lambda: generate(plain, 1, 1),
        "generate, a story": lambda: telling(ours),
        "model.generate, that story": lambda: telling(its_own),
        "model.generate, 8 samples, LoRA": samples,
        "generate, up to its first kernel": lambda: getting_ready(ours),
        "model.generate, up to its first kernel": lambda: getting_ready(its_own),
        "forward, decode": lambda: forward(1, 32),
        "forward, 128 tokens": lambda: forward(128, 1),
    }


def python(_: str) -> Work:
    def per_block(family: str, generate: Generate = _generate) -> Any:
        few, many = (_calls_a_token(_random_model(family, blocks), generate) for blocks in (2, 6))
        return (many - few) / 4, "calls a token and block", None

    work: Work = {family: functools.partial(per_block, family) for family in _FAMILIES}
    return work | {"llama, model.generate": lambda: per_block("llama", _its_own_generate)}


def choices(_: str) -> Work:
    """Scores 2,000 questions of four choices, each behind one of 20 few-shot prefixes."""

    def computed() -> Any:
        rng = random.Random(0)

        def text(shortest: int, longest: int) -> list[int]:
            return rng.choices(range(1, 256), k=rng.randint(shortest, longest))

        shots = [text(1000, 1100) for _ in range(20)]
        questions = [shots[number % 20] + text(20, 200) for number in range(2000)]
        prompts = [question + text(1, 20) for question in questions for _ in range(4)]
        pairs = itertools.pairwise(sorted(prompts))
        shared = sum([*map(operator.eq, *pair), False].index(False) for pair in pairs)
        model = _random_model("llama", 2)
        with _watching_programs(lambda inputs: len(inputs[0])) as counts:
            scores = nf4fuse.score(model, None, prompts)
        total = math.fsum(value for each in scores for value in each.logprobs)
        return sum(counts) / (sum(map(len, prompts)) - shared), "over the distinct ones", total

    return {"tokens computed": computed}


def triton(_: str) -> Work:
    """The host's side alone. A launch costs it the same at any size, so the blocks are small."""
    stub_driver.install()
    os.environ["NF4FUSE_BACKEND"] = "triton"
    models = {blocks: _random_model("llama", blocks) for blocks in (8, 32)}
    model = models[32]
    # No kernel writes anything, so all scratch memory starts as zeros, which are valid tokens.
    torch.empty = torch.zeros
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: resize(storage, size).fill_(0)

    def step(model: Any, generate: Generate) -> Any:
        generate(model, 1, 2)
        short, long = (_timed(functools.partial(generate, model, 1, n))[1] for n in (8, 108))
        return 10 * (long - short), "ms a step", None

    def calls() -> Any:
        cache, ids = model(torch.tensor([[1]])).past_key_values, torch.tensor([[1]])
        run = functools.partial(model, ids, past_key_values=cache)
        return _count_calls(lambda: [run() for _ in range(64)]) / 64 / 32, "calls a block", None

    work: Work = {
        f"{name}, {blocks} blocks": functools.partial(step, each, generate)
        for name, generate in (("generate", _generate), ("model.generate", _its_own_generate))
        for blocks, each in models.items()
    }
    return work | {"forward": calls}


def memory(_: str) -> Work:
    def peak(family: str, tokens: int) -> Any:
        model, prompt = _random_model(family, 2), [1] * tokens
        nf4fuse.generate(model, None, [prompt[:8]], max_new_tokens=2)
        reset_peak()
        before = resident("VmRSS")
        nf4fuse.generate(model, None, [prompt], max_new_tokens=2, max_length=8200)
        return (resident("VmHWM") - before) / 1e6, "MB with the cache", None

    return {
        f"{family}, {tokens} tokens": functools.partial(peak, family, tokens)
        for family in _FAMILIES
        for tokens in (4096, 8192)
    }


def _generate(model: Any, rows: int, new: int) -> list[list[int]]:
    prompts = [[token % model.config.vocab_size + row for token in _PROMPT] for row in range(rows)]
    made = nf4fuse.generate(model, None, prompts, max_new_tokens=new, **_NO_DRAFTS)
    return [each.tokens for each in made]


def _its_own_generate(model: Any, rows: int, new: int) -> Any:
    """The penalty keeps drafts out, and changes no count of calls with the blocks."""
    prompts = torch.tensor([_PROMPT] * rows) % model.config.vocab_size
    return model.generate(prompts, max_new_tokens=new, repetition_penalty=1.1)


@contextlib.contextmanager
def _watching_programs(note: Callable[[Any], Any]) -> Iterator[list[Any]]:
    """Collects what `note` makes of the inputs of each native program, before that runs."""
    from nf4fuse.backends.cpu import Program

    notes = []
    run = Program.run

    def watched(program: Program, inputs: Any, *rest: Any) -> None:
        notes.append(note(inputs))
        run(program, inputs, *rest)

    with mock.patch.object(Program, "run", watched):
        yield notes


@functools.lru_cache(1)
def _random_model(family: str, blocks: int) -> Any:
    import transformers

    settings = _SMALL | _FAMILIES[family] | {"num_hidden_layers": blocks}
    settings = {key: value for key, value in settings.items() if value is not None or "id" in key}
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return nf4fuse.load(folder, dtype=torch.bfloat16, device_map="cpu")


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def _count_calls(function: Callable[[], Any]) -> int:
    """Counts the calls of Python functions and of C ones that `function` makes."""
    events: list[str] = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def _calls_a_token(model: Any, generate: Generate) -> float:
    counts = [_count_calls(functools.partial(generate, model, 1, new)) for new in (40, 20, 40)]
    return (counts[2] - counts[1]) / 20


@torch.no_grad()
def main(part: str, model: str) -> None:
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    work = globals()[part](model)
    for function in work.values() if part in TIMED else ():
        function()
    print(json.dumps(list(work)), flush=True)
    for line in sys.stdin:
        print(json.dumps(work[line.strip()]()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
