"""Times the candidate tiles of each product of a Llama-3-8B block, under CUDA graphs.

Each is checked first. The fastest few are then timed again, in turns, with plain scales and with
nested ones. `bench/report.py` turns those results into kernels/tile_table.py.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from harness import block_products, command
from harness.block_products import Inputs, Product, Sizes
from harness.machine import usual_dtype
from harness.results import ERROR_LIMITS, Row, error_of
from harness.timing import cold_copies, measure
from nf4fuse import NF4Weight
from nf4fuse.kernels import backend, target
from nf4fuse.kernels.queue import Recorder, Work, Workspace, replay
from nf4fuse.kernels.tiles import SCRATCH, TOKEN_COUNTS, Tiles

_FINALISTS = 3


class Trial(NamedTuple):
    sizes: Sizes
    name: str
    tokens: int
    tiles: Tiles
    nested: bool = False


def candidates(M: int, N: int) -> Iterator[Tiles]:
    """The tiles worth trying, with programs enough for a large GPU.

    K is split only where there would be few programs otherwise.
    """
    shapes = []
    if M <= 32:
        thin = [(16, 8, 4), (16, 8, 8), (16, 16, 4), (16, 16, 8), (16, 16, 16), (16, 32, 8)]
        tall = [(32, 4, 4), (32, 8, 4), (32, 8, 8), (32, 16, 8), (64, 4, 4)]
        shapes += [
            Tiles("few", max(M, 2), rows, chunks, warps, stages)
            for rows, chunks, warps in (thin + tall if M <= 8 else tall[:3] + tall[4:])
            for stages in ((2, 3, 4) if M == 1 else (3,))
        ]
    if M >= 8:
        shapes += [
            Tiles("many", tokens, rows, chunks, warps, stages)
            for tokens in sorted({max(16, min(M, 64)), max(16, min(M, 128))})
            for rows, warps in ((64, 4), (128, 8))
            for chunks, stages in ((2, 3), (2, 5), (4, 3))
        ]
    for tiles, splits in itertools.product(shapes, (1, 2, 4, 8) if M > 1 else (1,)):
        programs = N // tiles.rows * -(-M // tiles.tokens) * splits
        if programs >= 128 and (splits == 1 or programs * tiles.warps <= 3584):
            yield tiles._replace(splits=splits)
    if M >= 64:
        yield SCRATCH


@functools.cache
def product_of(sizes: Sizes, name: str, device: torch.device) -> Product:
    dtype = usual_dtype(device) if device.type == "cuda" else torch.bfloat16
    return Product(name, sizes, dtype, device)


@functools.cache
def weights_of(product: Product, nested: bool, copy: int) -> list[NF4Weight]:
    return product.weights(nested)


@functools.cache
def inputs_of(product: Product, tokens: int) -> Inputs:
    return product.inputs(tokens)


@functools.cache
def exact_of(product: Product, tokens: int, nested: bool) -> Tensor:
    return product.exact(weights_of(product, nested, 0), inputs_of(product, tokens))


def record(trial: Trial, product: Product, copy: int, outputs: tuple[Tensor, ...]) -> list[Work]:
    op, inputs = (
        product.op(weights_of(product, trial.nested, copy)),
        inputs_of(product, trial.tokens),
    )
    program = backend.prepare([op], list(inputs), op.outs)
    with mock.patch("nf4fuse.kernels.launch_projection.choose", lambda *_: trial.tiles):
        return program.record(Recorder(Workspace(product.device)), tuple(inputs.values()), outputs)


def precompile(trial: Trial, device: torch.device) -> Trial:
    """Fills Triton's cache on disk, from another process. It launches nothing."""

    def launch(queue: Recorder, kernel: Any, programs: int, arguments: Any, **options: Any) -> None:
        kernel.warmup(*arguments, grid=(programs,), **options, **queue.options)

    product = product_of(trial.sizes, trial.name, device)
    idle = mock.patch.multiple(Recorder, launch=launch, call=mock.DEFAULT)
    if not target.INTERPRETED:
        with idle, contextlib.suppress(Exception):  # the trial itself will report it
            record(trial, product, 0, product.outputs(trial.tokens))
    return trial


def race(trials: Sequence[Trial], device: torch.device, seconds: float) -> list[Row]:
    """Times trials of one product and size. Raises ArithmeticError if one of them is wrong."""
    product, tokens, calls = product_of(*trials[0][:2], device), trials[0].tokens, []
    copies = 1 if target.INTERPRETED else cold_copies(product.nf4_bytes, device)
    outputs, limit = product.outputs(tokens), ERROR_LIMITS[product.dtype]
    for trial in trials:
        outputs[0].fill_(torch.nan)
        works = [record(trial, product, copy, outputs) for copy in reversed(range(copies))]
        exact = exact_of(product, tokens, trial.nested)
        error_of(f"nf4fuse with {trial}", torch.cat(outputs, 2), exact, limit)
        calls.append([functools.partial(replay, own, device) for own in works])
    timings = measure(calls, device, seconds, graphs=not target.INTERPRETED)
    place = {"tokens": tokens, "N": sum(product.rows), "K": product.K}
    return [
        place | {"nested": trial.nested, "tiles": trial.tiles, "seconds": timing.quantile(0.5)}
        for trial, timing in zip(trials, timings, strict=True)
    ]


def main() -> None:
    parser = command.parser(__doc__, seconds=0.002)
    parser.add_argument("--tokens", nargs="+", type=int, choices=TOKEN_COUNTS, default=TOKEN_COUNTS)
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    is_rehearsal = command.is_rehearsal(parser, device)
    sizes = block_products.REHEARSAL if is_rehearsal else block_products.LLAMA_3_8B
    trials = [
        Trial(sizes, name, tokens, tiles)
        for tokens, name in itertools.product(args.tokens, block_products.NAMES)
        for tiles in candidates(tokens, sum(block_products.LLAMA_3_8B.shape(name)[0]))
    ]
    trials = trials[:: len(trials) // 2] if is_rehearsal else trials
    heats: dict[tuple[str, int], list[tuple[float, Trial]]] = {}
    failures = []
    compiled = functools.partial(precompile, device=device)

    def attempt(own: Sequence[Trial], seconds: float) -> list[Row]:
        try:
            return race(own, device, seconds)
        except OutOfResources:  # of shared memory
            return []
        except Exception as error:  # one bad candidate must not cost the sweep
            failures.append(f"{own}: {error!r}")
            return []

    workers = max(1, min(len(os.sched_getaffinity(0)), 16) - 1)
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        for trial in pool.imap_unordered(compiled, trials):
            for row in attempt([trial], args.seconds):
                heats.setdefault((trial.name, trial.tokens), []).append((row["seconds"], trial))
                print(
                    f"{trial.name:5}{trial.tokens:4} {1e6 * row['seconds']:8.1f} us", *trial.tiles
                )
        finals = [[trial for _, trial in sorted(own)[:_FINALISTS]] for own in heats.values()]
        finals = [own + [trial._replace(nested=True) for trial in own] for own in finals]
        pool.map(compiled, itertools.chain(*finals), chunksize=1)
    for final in finals:
        results.keep(attempt(final, 4 * args.seconds))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
