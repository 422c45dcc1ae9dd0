"""Times a whole model's decode and prefill, beside bitsandbytes and llama.cpp.

Decoding is greedy, with no drafts, and its times are per step. nf4fuse and llama.cpp pay for a
whole call, with its setup and its prompts. transformers' loop is slow, so it makes fewer tokens,
and gets its prompts free. "error" is the RMS distance of the chosen tokens' logits from the best
ones in stock bitsandbytes, over their RMS.
"""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness import command, generators, memory, models, peers, prompts
from harness.command import count
from harness.generators import MOST_STEPS, Call
from harness.results import Entry, Row, error_of, race
from nf4fuse.engine.choice import open_runner
from nf4fuse.engine.model import Model
from nf4fuse.engine.runner import Limits

_LIMIT = 0.1  # rounding gives about 0.02 over 32 blocks of bfloat16, and a wrong token about 1
_PARTS = ["decode", "prefill", "cached", "memory"]
_OPTIONAL = ["model.generate", "no-graphs", "patched", "bitsandbytes", "dense", "llama.cpp"]
_CHECKED_TOKENS = 20
_STEPS_A_CALL = 8  # behind a long cache


class Contest:
    """One model as each contender takes it, and the races between them."""

    def __init__(
        self, source: models.Source, dtype: str, device: torch.device, args: argparse.Namespace
    ) -> None:
        self._source = source
        self._dtype = dtype
        self._device = device
        self._args = args
        self._stock = source.stock(dtype, device)
        self._ours = models.patched(self._stock)
        runner = open_runner(Model(self._ours), Limits.checked(None, None, None)).name
        if runner != "engine":
            raise ValueError(f"the model must run on the engine, got {runner}")

        self._oracle = models.bitsandbytes(self._stock)
        self._in_transformers: dict[str, Any] = {}  # the contenders that take its forward and loop
        if "patched" not in args.skip:
            self._in_transformers["nf4fuse, in transformers' loop"] = self._ours
        if "bitsandbytes" not in args.skip:
            self._in_transformers[f"bitsandbytes {dtype}"] = self._oracle
            if device.type == "cpu" and dtype != "float32":  # its faster dtype on some CPUs
                self._oracle = models.bitsandbytes(source.stock("float32", device))
                self._in_transformers["bitsandbytes float32"] = self._oracle
        if "dense" not in args.skip:
            self._in_transformers[f"dense {dtype}"] = models.dense(self._stock)
        self._known_logits: dict[str, Tensor] = {}

        self._folder = tempfile.TemporaryDirectory()
        self._files: dict[str, Path] = {}  # llama.cpp's
        config = self._stock.config if source.is_random else source.config()
        if "llama.cpp" not in args.skip and peers.has_llama_cpp(config, device, source.is_random):
            from harness.llama_cpp_peer import write_files

            checkpoint = None if source.is_random else source.name
            self._files = write_files(Path(self._folder.name), config, checkpoint)

    def close(self) -> None:
        self._folder.cleanup()

    def decode(self, batch_size: int, new_tokens: int) -> list[Row]:
        args = self._args
        ids = self._prompts(batch_size, args.prompt)
        calls = {"nf4fuse": generators.engine(self._ours, ids, new_tokens)}
        if batch_size > 1 and not ids.is_cuda:  # on a CPU, a batch changes no bit
            checked = min(new_tokens, _CHECKED_TOKENS)
            alone = generators.engine(self._ours, ids[:1], checked)()
            if not torch.equal(generators.engine(self._ours, ids, checked)()[:1], alone):
                raise ArithmeticError(f"nf4fuse is wrong in a batch of {batch_size}: not as alone")
        if "model.generate" not in args.skip:
            calls["nf4fuse, model.generate"] = generators.own_generate(self._ours, ids, new_tokens)
        if ids.is_cuda and "no-graphs" not in args.skip:
            twin = models.patched(self._stock)  # or each call would undo what the other has kept
            calls["nf4fuse, no graphs"] = generators.engine(twin, ids, new_tokens, graphs=False)
        for name, model in self._in_transformers.items():
            calls[name] = generators.transformers_loop(model, ids, args.loop_tokens)
        return self._race(calls, ids, new_tokens, batch_size)

    def prefill(self, length: int) -> list[Row]:
        ids = self._prompts(1, length)
        logits = self._ours(ids, logits_to_keep=1).logits
        error_of("nf4fuse's forward", logits, self._logits(ids, 1).double(), _LIMIT)
        calls = {"nf4fuse": generators.engine(self._ours, ids, 1)}
        for name, model in self._in_transformers.items():
            calls[name] = generators.forward(model, ids)
        return self._race(calls, ids, 1, length)

    def behind_cache(self, cached: int) -> list[Row]:
        """Only steps are timed. The caches are random, so the check is on a short prompt."""
        ids = self._prompts(1, self._args.prompt)
        checked = self._entry("nf4fuse", generators.engine(self._ours, ids, _CHECKED_TOKENS), ids)
        prompt = self._prompts(1, cached + 1)[0].tolist()
        step = generators.engine_behind_cache(self._ours, prompt)
        entries = [Entry("nf4fuse", [_repeated(step)], 0, checked.error, _STEPS_A_CALL)]
        with self._llama_cpp(cached + MOST_STEPS, 1) as contexts:
            if contexts:
                from harness.llama_cpp_peer import random_cache

                state = random_cache(Path(self._folder.name), self._stock.config, cached)
            for name, context in contexts.items():
                context.restore(cached, state)
                step = functools.partial(context.step, [prompt[-1:]])
                entries.append(Entry(name, [_repeated(step)], repeats=_STEPS_A_CALL))
            return race(entries, 1, self._device, self._args.seconds)

    def peak_memory(self, length: int) -> list[Row]:
        ids = self._prompts(1, length)
        new_tokens = self._args.loop_tokens
        load = functools.partial(self._source.stock, self._dtype, self._device)
        setups = {"nf4fuse": functools.partial(_load_ours, load, ids)}
        if "bitsandbytes" not in self._args.skip:
            setup = functools.partial(_load_bitsandbytes, load, ids, new_tokens)
            setups[f"bitsandbytes {self._dtype}"] = setup
        for name, path in self._files.items():
            setups[name] = functools.partial(_load_llama_cpp, path, ids)
        return memory.peaks(setups, self._device, counts_setup=True)

    def _prompts(self, batch_size: int, length: int) -> Tensor:
        lists = prompts.of_one_length(self._stock.config.vocab_size, batch_size, length)
        return torch.tensor(lists, device=self._device)

    @contextlib.contextmanager
    def _llama_cpp(self, tokens: int, batch_size: int) -> Iterator[dict[str, Any]]:
        with contextlib.ExitStack() as stack:
            contexts = {}
            for name, path in self._files.items():
                from harness.llama_cpp_peer import opened

                contexts[name] = stack.enter_context(opened(path, tokens, batch_size))
            yield contexts

    def _race(self, calls: dict[str, Call], ids: Tensor, new_tokens: int, tokens: int) -> list[Row]:
        """Adds llama.cpp to the calls. `tokens` are those that count in one step."""
        entries = [self._entry(name, call, ids) for name, call in calls.items()]
        with self._llama_cpp(ids.shape[1] + new_tokens, len(ids)) as contexts:
            for name, context in contexts.items():
                call = functools.partial(context.generate, ids.tolist(), new_tokens)
                if self._source.is_random:  # its weights are not the oracle's, so it only warms up
                    call()
                    entries.append(Entry(name, [call], repeats=new_tokens))
                else:
                    entries.append(self._entry(name, call, ids))
            return race(entries, tokens, self._device, self._args.seconds)

    def _entry(self, name: str, call: Call, ids: Tensor) -> Entry:
        """Checks a contender. Logits have near ties, so a token need only be about the likeliest.

        On a CPU the oracle is slow, and sees only the start of the first and the last sequence.
        """
        tokens = call().to(ids.device)
        steps = tokens.shape[1]
        if not ids.is_cuda:
            ends = sorted({0, len(ids) - 1})
            ids = ids[ends]
            tokens = tokens[ends, :_CHECKED_TOKENS]
        logits = self._logits(torch.cat([ids, tokens[:, :-1]], 1), tokens.shape[1])
        chosen = logits.gather(2, tokens[..., None])[..., 0]
        error = error_of(name, chosen, logits.amax(2).double(), _LIMIT)
        # On a CPU the engine reads a narrower copy of the head, so only a GPU's bytes are known.
        read = models.bytes_read(self._in_transformers.get(name, self._ours)) if ids.is_cuda else 0
        return Entry(name, [call], read, error, steps)

    def _logits(self, ids: Tensor, last: int) -> Tensor:
        """The oracle's. Contenders that follow each other often chose the same tokens."""
        key = str(ids.tolist())
        if key not in self._known_logits:
            self._known_logits = {key: self._oracle(ids, logits_to_keep=last).logits}
        return self._known_logits[key]


def _repeated(step: Callable[[], object]) -> Callable[[], object]:
    return lambda: [step() for _ in range(_STEPS_A_CALL)]


def _load_ours(load: Callable[[], Any], ids: Tensor) -> Call:
    """So many new tokens include the int8 copy that screens the head."""
    return generators.engine(models.patched(load()), ids, _CHECKED_TOKENS)


def _load_bitsandbytes(load: Callable[[], Any], ids: Tensor, new_tokens: int) -> Call:
    model = models.bitsandbytes(load())
    return functools.partial(model.generate, ids, max_new_tokens=new_tokens, do_sample=False)


def _load_llama_cpp(path: Path, ids: Tensor) -> Call:
    from harness import llama_cpp_peer

    model = llama_cpp_peer.Model(path, maps_file=False)  # or repacked weights would count twice
    context = llama_cpp_peer.Context(model, ids.shape[1] + _CHECKED_TOKENS)
    return functools.partial(context.generate, ids.tolist(), _CHECKED_TOKENS)


def races(
    source: models.Source, dtype: str, device: torch.device, args: argparse.Namespace
) -> Iterator[tuple[str, list[Row]]]:
    with contextlib.closing(Contest(source, dtype, device, args)) as contest:
        if "decode" in args.parts:
            for batch_size, new_tokens in zip(args.batch_sizes, args.new_tokens, strict=True):
                yield f"decode, batch {batch_size}", contest.decode(batch_size, new_tokens)
        if "prefill" in args.parts:
            yield f"prefill of {args.prefill:,}", contest.prefill(args.prefill)
        if "cached" in args.parts:
            yield f"decode, {args.cached:,} cached", contest.behind_cache(args.cached)
        if "memory" in args.parts:
            yield f"peak memory, prompt of {args.prefill:,}", contest.peak_memory(args.prefill)


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__, seconds=5)
    models.add_flags(parser)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add("--skip", nargs="+", choices=_OPTIONAL, default=[], help="contenders")
    add("--batch-sizes", nargs="+", type=count, default=[1, 8, 32], help="default: 1 8 32")
    add("--new-tokens", nargs="+", type=count, default=[128, 64, 32], help="for each batch size")
    add("--loop-tokens", type=count, default=8, help="of transformers' loop; default: 8")
    add("--prompt", type=count, default=4, help="tokens before decode; default: 4")
    add("--prefill", type=count, default=256, help="tokens; default: 256")
    add("--cached", type=count, default=4096, help="tokens; default: 4096")
    args = parser.parse_args()
    if len(args.batch_sizes) != len(args.new_tokens):
        parser.error(f"--new-tokens needs {len(args.batch_sizes)} values, got {args.new_tokens}")
    if args.prompt < 2:
        parser.error(f"--prompt must be at least 2, got {args.prompt}")
    source = models.source_of(parser, args)
    device, results = command.start(args, __doc__)
    for dtype in args.dtypes:
        for work, rows in races(source, dtype, device, args):
            results.add(rows, source.title, dtype, work)


if __name__ == "__main__":
    main()
