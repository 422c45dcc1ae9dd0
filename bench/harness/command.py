"""The flags and the heading that the benchmarks share."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from nf4fuse.cli.devices import default_device

from .machine import describe_machine
from .results import Results

CONFIGS = Path(__file__).parents[1] / "configs"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEGEND = '"speed-up" is how many times as fast the first line is as that line. Under 1 is a loss.'


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return int(text)


def duration(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return float(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: it must be a file in a folder")
    return path


def chart_file(text: str) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("needs matplotlib: pip install 'nf4fuse[bench]'")
    return output_file(text)


def available_device(text: str) -> str:
    if text == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch finds no GPU")
    return text


def parser(
    description: str, seconds: float | None = 0.5, cpu_only: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    if cpu_only:
        parser.set_defaults(device="cpu")
    else:
        add("--device", type=available_device, choices=["cpu", "cuda"], help="default: any GPU")
    if seconds:
        add("--seconds", type=duration, default=seconds, help=f"a contender; default: {seconds}")
    add("--json", type=output_file, metavar="FILE", help="save the results")
    return parser


def is_rehearsal(parser: argparse.ArgumentParser, device: torch.device) -> bool:
    """Whether Triton's interpreter stands in for a GPU, so that times mean nothing."""
    from nf4fuse.kernels import target

    if device.type != "cuda" and not target.INTERPRETED:
        parser.error("this needs a GPU, or TRITON_INTERPRET=1 for a rehearsal")
    return target.INTERPRETED


def start(args: argparse.Namespace, description: str) -> tuple[torch.device, Results]:
    """Prints the machine and the description's second paragraph, and seeds torch."""
    device = torch.empty(0, device=args.device or default_device()).device  # with its index
    machine = describe_machine(device)
    print("\n".join(f"{key}: {value}" for key, value in machine.items()))
    print("\n" + description.split("\n\n")[1].strip() + "\n" + _LEGEND)
    torch.manual_seed(0)
    return device, Results(args.json, machine, sys.argv)
