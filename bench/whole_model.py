"""Times `generate` on a whole model, with its head, beside llama.cpp on a CPU.

Nothing is drafted and nothing is shared. "our lead" is how many times faster the first row is than
that row; under 1 is a loss. In decode the times are per step, with a share of the whole call: its
setup, a prompt of 4 tokens a row, and the copy that screens the head. "error" is the RMS distance
of the chosen tokens' logits from the best ones in stock bitsandbytes, over their RMS.
"""

import argparse
import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import command
import model_memory
import model_runs
import nf4fuse
import random_models
import results
from generate import generation_entry
from nf4fuse.backends.program import PagedState
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler
from nf4fuse.hf.weights.synthetic import random_causal_lm
from random_models import count

_PARTS = ["decode", "prefill", "cached", "step", "busy", "memory"]
_PROMPT, _CHECKED_TOKENS = 4, 20
_STEPS, _MOST_STEPS = 8, 512  # behind a long cache: in a call, and in all
_STEP_TOKENS = 1, 2, 3, 4, 5, 6, 8, 12, 16
_BUSY_TOKENS = 64
# It ends with this process, however that ends.
_BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
_CPU = torch.device("cpu")


class Work(NamedTuple):
    title: str
    rows: int
    prompt_tokens: int
    new_tokens: int


def build(name: str, is_random: bool, kind: str = "nf4fuse") -> Any:
    from transformers import AutoConfig

    if not is_random:
        model = model_runs.checkpoint(name, kind, torch.bfloat16, _CPU)
        model.generation_config.eos_token_id = None
        return model
    config = AutoConfig.from_pretrained(name).get_text_config(decoder=True)
    stock = random_causal_lm(config, config.num_hidden_layers, torch.bfloat16, _CPU)
    return random_models.patched(stock) if kind == "nf4fuse" else stock


def prompts_for(model: Any, rows: int, tokens: int) -> list[list[int]]:
    """The first row is always the same, and no two begin alike."""
    generator, size = torch.Generator().manual_seed(0), model.config.vocab_size
    rest = [torch.randint(size, (tokens - 1,), generator=generator).tolist() for _ in range(rows)]
    return [[(7 + row) % size, *ids] for row, ids in enumerate(rest)]


def generate(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    made = nf4fuse.generate(model, None, prompts, max_new_tokens=new_tokens, draft_tokens=0)
    return [completion.tokens for completion in made]


def stepper(model: Any, rows: int, cached: int) -> Callable[[], object]:
    """Each call is a step of decode. The cache starts with that many random keys a row."""
    engine = Engine(Model(model, cached + 1 + _MOST_STEPS), Limits(rows, draft_tokens=0))
    reader = PromptReader(engine, None, _MOST_STEPS)
    own = [reader.row("", ids, reader.params()) for ids in prompts_for(model, rows, cached + 1)]
    engine.cache.reserve(
        cached + _MOST_STEPS,
        rows * engine.cache.layout.need(cached + _MOST_STEPS),
        engine.step_size,
    )
    for row in own:
        state = engine.cache.blocks.state_of(row)
        state.tables = engine.cache.pool.extended(state.tables, cached)
        state.ids = row.prompt[:-1]
    assert engine.compiled.memory
    for kept in engine.cache.layout.places:
        if not isinstance(kept, PagedState):
            raise ValueError("no random cache is made for recurrent layers: give other --parts")
        for pages in engine.compiled.memory.pages_of(kept)[:2]:
            pages.normal_()
    steps = Scheduler(engine).run(own)
    for _ in range(4):  # by then the head is screened
        next(steps)
    return functools.partial(next, steps)


class Race:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._args, stock = args, build(args.model, args.random, "bitsandbytes")
        self._model = random_models.patched(stock) if args.random else build(args.model, False)
        model, prompt = self._model, prompts_for(self._model, 1, _PROMPT)
        self._expected = generate(model, prompt, _CHECKED_TOKENS)[0]
        tokens = functools.partial(torch.tensor, [self._expected])
        checked = generation_entry("nf4fuse", tokens, model, stock, torch.tensor(prompt))
        self._entry = checked._replace(bytes_read=0)
        self._folder, self._peers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        longest = max(args.cached + _MOST_STEPS, args.prefill)
        for format in model_runs.llama_formats(model.config, _CPU):
            from llama_cpp_peer import LlamaCpp

            peer = LlamaCpp(model.config, format, longest, torch.get_num_threads(), self._folder)
            self._peers[f"llama.cpp {format}"] = stack.enter_context(contextlib.closing(peer))

    def whole_calls(self, work: Work) -> list[results.Row]:
        _, rows, prompt_tokens, new_tokens = work
        prompts = prompts_for(self._model, rows, prompt_tokens)

        def ours() -> None:
            first = generate(self._model, prompts, new_tokens)[0][:_CHECKED_TOKENS]
            if prompt_tokens == _PROMPT and first != self._expected[: len(first)]:
                raise ArithmeticError(f"nf4fuse gives other tokens among {rows} rows than alone")

        with self._contexts(prompt_tokens + new_tokens, rows) as contexts:
            calls = [functools.partial(c.generate, prompt_tokens, new_tokens) for c in contexts]
            return self._race([ours, *calls], rows if new_tokens > 1 else prompt_tokens, new_tokens)

    def behind_a_cache(self, cached: int) -> list[results.Row]:
        steps = [stepper(self._model, 1, cached)]
        with self._contexts(cached + _MOST_STEPS, 1) as contexts:
            if contexts:
                from llama_cpp_peer import random_cache

                threads = torch.get_num_threads()
                state = random_cache(self._model.config, cached, threads, self._folder)
                for context in contexts:
                    context.restore(cached, state)
                    steps.append(functools.partial(context.step, 1))
            calls = [lambda step=step: [step() for _ in range(_STEPS)] for step in steps]
            return self._race(calls, 1, _STEPS)

    def by_tokens(self) -> list[results.Row]:
        """Here "our lead" is a step's cost in steps of one token."""
        entries = [
            results.Entry(f"{rows} token(s)", [stepper(self._model, rows, 0)], 0, None)
            for rows in _STEP_TOKENS
        ]
        return results.race(entries, 1, _CPU, self._args.seconds, sample_seconds=1e-9)

    def on_busy_cores(self, programs: int) -> list[results.Row]:
        """Here "our lead" is the time with all threads over that with one."""
        prompts = prompts_for(self._model, 1, _PROMPT)
        usual = torch.get_num_threads()

        def call(threads: int) -> None:
            torch.set_num_threads(threads)
            generate(self._model, prompts, _BUSY_TOKENS)
            torch.set_num_threads(usual)

        entries = [
            results.Entry(f"{n} thread(s)", [functools.partial(call, n)], 0, None, _BUSY_TOKENS)
            for n in (1, usual)
        ]
        with contextlib.ExitStack() as stack:
            for _ in range(programs):
                other = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]))
                stack.callback(other.kill)
            return results.race(entries, 1, _CPU, self._args.seconds)

    @contextlib.contextmanager
    def _contexts(self, tokens: int, rows: int) -> Iterator[list[Any]]:
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(contextlib.closing(peer.context(tokens, rows)))
                for peer in self._peers.values()
            ]

    def _race(self, calls: list[Any], tokens: int, repeats: int) -> list[results.Row]:
        entries = [self._entry._replace(calls=calls[:1], repeats=repeats)] + [
            results.Entry(name, [call], 0, None, repeats)
            for name, call in zip(self._peers, calls[1:], strict=True)
        ]
        return results.race(entries, tokens, _CPU, self._args.seconds)


def races(race: Race, args: argparse.Namespace) -> Iterator[tuple[str, list[results.Row]]]:
    works = [
        Work(f"decode, {rows} row(s)", rows, _PROMPT, new_tokens)
        for rows, new_tokens in zip(args.rows, args.new_tokens, strict=True)
        if "decode" in args.parts
    ]
    works += [Work("prefill", 1, args.prefill, 1)] * ("prefill" in args.parts)
    for work in works:
        yield work.title, race.whole_calls(work)
    if "cached" in args.parts:
        yield f"decode behind {args.cached}", race.behind_a_cache(args.cached)
    if "step" in args.parts:
        yield "a step by its tokens", race.by_tokens()
    if "busy" in args.parts:
        cores = torch.get_num_threads()
        for programs in sorted({1, cores, 2 * cores}):
            yield f"beside {programs} busy program(s)", race.on_busy_cores(programs)


def generating(name: str, is_random: bool, top_p: float, _: Path) -> Callable[[], object]:
    model = build(name, is_random)
    options = {"max_new_tokens": model_memory.NEW_TOKENS, "temperature": 1.0, "top_p": top_p}
    prompts = prompts_for(model, 1, model_memory.PROMPT)
    return functools.partial(nf4fuse.generate, model, None, prompts, **options)


def memory(args: argparse.Namespace) -> list[results.Row]:
    from transformers import AutoConfig

    kinds = {"nf4fuse": 1.0, "nf4fuse, top-p: no screen": 0.9}
    builders: dict[str, model_memory.Builder] = {
        name: functools.partial(generating, args.model, args.random, top_p)
        for name, top_p in kinds.items()
    }
    return model_memory.measure(args.model, builders, AutoConfig.from_pretrained(args.model), _CPU)


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=10)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--random", action="store_true", help="read only its config, as from bench/configs")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add("--rows", nargs="+", type=count, default=[1, 8, 32], help="default: 1 8 32")
    add("--new-tokens", nargs="+", type=count, default=[128, 64, 32], help="for each of --rows")
    add("--prefill", type=count, default=256, help="tokens; default: 256")
    add("--cached", type=count, default=4096, help="tokens; default: 4096")
    command.add_plot(parser)
    parser.set_defaults(device="cpu")
    args = command.parse(parser)
    if args.device != "cpu" or len(args.rows) != len(args.new_tokens):
        parser.error("this runs on a CPU, and needs one of --new-tokens for each of --rows")
    return args


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    _, machine = command.start(args, __doc__)
    rows = []
    with contextlib.ExitStack() as stack:
        is_timed = args.parts != ["memory"]
        for work, found in races(Race(args, stack), args) if is_timed else ():
            rows += results.show_titled(f"{Path(args.model).name}: {work}", found)
    if args.plot and (compared := [row for row in rows if "(s)" not in row["contender"]]):
        results.plot_bars(args.plot, machine, compared)
    if "memory" in args.parts:
        rows += memory(args)
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
