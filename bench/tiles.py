"""Times other tile sizes against those that kernels/tiles.py chooses, under CUDA graphs.

A row with "our lead" under 1 beats the present choice. Without a GPU, TRITON_INTERPRET=1 rehearses
the sweep on a tiny shape, and its times mean nothing.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from triton.errors import TritonError

import results
from contenders import SHAPES, Shape, Workload, with_tiles
from nf4fuse.kernels import target
from nf4fuse.kernels.tiles import Tiles, choose
from timing import describe_machine


def neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """Tiles that differ in one respect, or that trade rows for chunks or warps."""
    _, tokens, rows, chunks, warps, stages, _ = tiles
    changes = [{"rows": rows * 2}, {"rows": rows // 2}, {"warps": warps * 2}]
    changes += [{"rows": rows * 2, "warps": warps * 2}, {"stages": stages + 1}]
    changes += [{"stages": stages - 1}]
    if tiles.registers:
        changes += [{"registers": 168}]
    if tiles.route == "few":
        changes += [{"chunks": chunks // 2}, {"rows": rows * 2, "chunks": chunks // 2}]
        changes += [{"chunks": chunks * 2}, {"rows": rows // 2, "chunks": chunks * 2}]
    else:
        changes += [{"tokens": tokens * 2}, {"tokens": tokens // 2}]
        changes += [{"route": "few", "tokens": 32, "rows": 32, "chunks": 4, "stages": 3}]
    for change in changes:
        if (other := tiles._replace(**change)).rows >= 16:
            yield other


def label(tiles: Tiles) -> str:
    route, tokens, rows, chunks, warps, stages, registers = tiles
    return f"nf4fuse {route} {tokens}x{rows}x{chunks} w{warps} s{stages} r{registers or '-'}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3-8B")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 16, 256, 32])
    parser.add_argument("--minutes", type=float, default=3, help="start no new size after this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    args = parser.parse_args()
    if target.INTERPRETED:
        workload, mode = Workload(Shape(64, 2, 1, 16), torch.device("cpu"), cold=False), "eager"
        workload.dtype, args.tokens = torch.bfloat16, [1, 33]
    elif torch.cuda.is_available():
        workload, mode = Workload(SHAPES[args.shape], torch.device("cuda")), "graph"
    else:
        parser.error("the sweep needs a GPU, or TRITON_INTERPRET=1 for a rehearsal")

    deadline = time.monotonic() + 60 * args.minutes
    machine, gpu = describe_machine(workload.device), target.current(workload.merged.device)
    ours, rows = workload.ours("triton"), []
    for tokens in args.tokens:
        if time.monotonic() > deadline:
            print(f"out of time: {tokens} tokens left out")
            continue
        chosen = choose(tokens, workload.shape.hidden, workload.dtype, gpu)
        contenders = [with_tiles(ours, label(chosen), chosen)]
        for tiles in neighbours(chosen):
            contender = with_tiles(ours, label(tiles), tiles)
            try:
                results.check(workload, [contender], workload.inputs(tokens))
                contenders.append(contender)
            except (TritonError, ArithmeticError) as error:
                print(f"{contender.name} is left out: {error}")
        found = results.compare(workload, contenders, tokens, 0.05, [mode])
        results.show("a rehearsal" if target.INTERPRETED else args.shape, found)
        rows += found
        if args.json:
            results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
