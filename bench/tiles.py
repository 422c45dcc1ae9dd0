"""Times the candidate tiles of each product of a Llama-3-8B block, under CUDA graphs.

Each is checked first. `bench/report.py` turns the results into kernels/tile_table.py.
"""

import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

import block_products
import command
import results
from block_products import Inputs, Product, Sizes
from contenders import usual_dtype
from nf4fuse import NF4Weight
from nf4fuse.kernels import backend
from nf4fuse.kernels.queue import Work, Workspace, replay
from nf4fuse.kernels.tiles import SCRATCH, TOKEN_COUNTS, Tiles
from timing import cold_copies, measure


class Trial(NamedTuple):
    sizes: Sizes
    name: str
    tokens: int
    tiles: Tiles
    nested: bool


def candidates(M: int, N: int) -> Iterator[Tiles]:
    """With 128 to about 2,000 programs, and registers enough for each."""
    shapes = []
    if M <= 32:
        shapes += [
            Tiles("few", max(M, 2), rows, chunks, warps, stages)
            for rows, chunks, warps in ((16, 8, 4), (16, 16, 4), (16, 16, 8), (32, 4, 4), (32, 8, 4))
            for stages in (3, 4)
        ]
    if M >= 8:
        shapes += [
            Tiles("many", tokens, rows, chunks, warps, stages)
            for tokens in {max(16, min(M, 64)), max(16, min(M, 128))}
            for rows, warps in ((64, 4), (128, 8))
            for chunks, stages in ((2, 3), (2, 4), (4, 3))
        ]
    for tiles, splits in itertools.product(shapes, (1, 2, 3, 4, 8)):
        programs = N // tiles.rows * -(-M // tiles.tokens) * splits
        if programs >= 128 and (splits == 1 or programs <= 576):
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
def problem_of(product: Product, tokens: int, nested: bool) -> tuple[Inputs, Tensor]:
    inputs = product.inputs(tokens)
    return inputs, product.exact(weights_of(product, nested, 0), inputs)


def record(trial: Trial, device: torch.device, copies: int) -> list[list[Work]]:
    """The launches for each copy of the weights. Raises ArithmeticError if they are wrong."""
    product, workspace, found = product_of(*trial[:2], device), Workspace(device), []
    inputs, exact = problem_of(product, trial.tokens, trial.nested)
    outputs = tuple(out.fill_(torch.nan) for out in product.outputs(trial.tokens))
    with mock.patch("nf4fuse.kernels.launch_projection.choose", lambda *_: trial.tiles):
        for copy in reversed(range(copies)):
            op = product.op(weights_of(product, trial.nested, copy))
            program = backend.prepare([op], list(inputs), op.outs)
            found.append(program.record(workspace, tuple(inputs.values()), outputs))
    limit = results.ERROR_LIMITS[product.dtype]
    results.error_of(f"nf4fuse with {trial}", torch.cat(outputs, 2), exact, limit)
    return found


def compiles(trial: Trial, device: torch.device) -> bool:
    """It fills Triton's cache on disk, so other processes can do this."""
    try:
        record(trial, device, 1)
    except OutOfResources:
        return False
    return True


def main() -> None:
    parser = command.parser(__doc__, seconds=0.002)
    parser.add_argument("--minutes", type=float, default=8, help="stop after this; default: 8")
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    deadline, is_rehearsal = time.monotonic() + 60 * args.minutes, command.is_rehearsal(parser, device)
    sizes = block_products.REHEARSAL if is_rehearsal else block_products.LLAMA_3_8B
    trials = [
        Trial(sizes, name, tokens, tiles, nested)
        for tokens, name in itertools.product(TOKEN_COUNTS, block_products.NAMES)
        for tiles in candidates(tokens, sum(product_of(sizes, name, device).rows) * (1 + 31 * is_rehearsal))
        for nested in (False, True)
    ]
    trials = trials[:: len(trials) // 4] if is_rehearsal else trials
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 16)) as pool:
        fit = pool.map(functools.partial(compiles, device=device), trials)
    rows = []
    for trial in itertools.compress(trials, fit):
        if time.monotonic() > deadline:
            break
        product = product_of(sizes, trial.name, device)
        works = record(trial, device, 1 if is_rehearsal else cold_copies(product.nf4_bytes, device))
        calls = [functools.partial(replay, own, device) for own in works]
        (timing,) = measure([calls], device, args.seconds, graphs=not is_rehearsal)
        place = {"tokens": trial.tokens, "N": sum(product.rows), "K": product.K}
        rows.append(
            place | {"nested": trial.nested, "tiles": trial.tiles, "seconds": timing.quantile(0.5)}
        )
    print(f"\n{len(rows)} of {sum(fit)} trials were timed, and {fit.count(False)} more do not fit")
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
