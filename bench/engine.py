"""Times `generate`, and a patched model's own `generate` and forward, and counts the host's work.

Each contender is a process of its own, and they take turns. With --against, another build of
nf4fuse runs the same work: "lead" is the median of its time over ours within a round.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import command
import engine_work
import results


class Process:
    """Runs engine_work.py on the build in that folder, or on the installed one."""

    def __init__(self, part: str, model: str, folder: str | None) -> None:
        env = os.environ | ({"PYTHONPATH": folder} if folder else {})
        if part == "memory":  # or glibc keeps what was freed, differently in each run
            env["MALLOC_MMAP_THRESHOLD_"] = "65536"
        arguments = [sys.executable, engine_work.__file__, part, model]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True, env=env)
        self.names: list[str] = self._read()

    def ask(self, name: str) -> tuple[float, str, Any]:
        """A measurement, its unit, and a result that both builds must agree on."""
        print(name, file=self._child.stdin, flush=True)
        return tuple(self._read())

    def close(self) -> None:
        self._child.communicate()

    def _read(self) -> Any:
        assert self._child.stdout
        if not (line := self._child.stdout.readline()):
            raise RuntimeError("a contender has failed")
        return json.loads(line)


def race(processes: list[Process], rounds: int) -> Iterator[results.Row]:
    names = processes[0].names
    samples = {name: [list[float]() for _ in processes] for name in names}
    units = {}
    for round_ in range(rounds):
        for name in names:
            answers = []
            for turn in range(len(processes)):
                number = (round_ + turn) % len(processes)
                value, units[name], answer = processes[number].ask(name)
                samples[name][number].append(value)
                answers.append(answer)
            if answers != answers[:1] * len(answers):
                raise ArithmeticError(f"the two builds differ in {name}: {answers}")
    for name, (ours, *others) in samples.items():
        row = {"work": name, "unit": units[name], "ours": statistics.median(ours)}
        for other in others:
            row["other"] = statistics.median(other)
            ratios = [b / a for a, b in zip(ours, other, strict=True) if a > 0]
            row["lead"] = statistics.median(ratios) if ratios else None
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=engine_work.PARTS, default=engine_work.PARTS)
    parser.add_argument("--against", metavar="FOLDER", help="as from pip install --target FOLDER")
    parser.add_argument("--rounds", type=int, default=9, help="of the timed parts; default: 9")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.set_defaults(device="cpu", seconds=1)
    args = command.parse(parser)
    _, machine = command.start(args, __doc__)
    rows = []
    for part in args.parts:
        print(f"\n{part:57}{'ours':>10}" + f"{'other':>10}{'lead':>8}" * bool(args.against))
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(contextlib.closing(Process(part, args.model, folder)))
                for folder in [None, args.against][: 1 + bool(args.against)]
            ]
            for row in race(processes, args.rounds if part in engine_work.TIMED else 1):
                line = f"  {row['work'] + ', ' + row['unit']:55}{row['ours']:10,.2f}"
                line += f"{row['other']:10,.2f}" if "other" in row else ""
                print(line + (f"{row['lead']:7.2f}x" if row.get("lead") else ""), flush=True)
                rows.append(row)
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
