"""The flags and the heading that the benchmarks share."""

import argparse
import importlib.util
from pathlib import Path

import torch

from nf4fuse.cli.devices import default_device
from timing import describe_machine


def parser(description: str, seconds: float = 0.5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--seconds", type=float, default=seconds, help=f"a row; default: {seconds}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    return parser


def add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a chart, such as speed.png")


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if not 0 < args.seconds < float("inf"):
        parser.error(f"--seconds must be positive, got {args.seconds}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if getattr(args, "plot", None) and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install 'nf4fuse[bench]'")
    for path in vars(args).values():
        if isinstance(path, Path) and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}: it must be a file in a folder that exists")
    return args


def is_rehearsal(parser: argparse.ArgumentParser, device: torch.device) -> bool:
    """Whether Triton's interpreter stands in for a GPU, so that times mean nothing."""
    from nf4fuse.kernels import target

    if device.type != "cuda" and not target.INTERPRETED:
        parser.error("this needs a GPU, or TRITON_INTERPRET=1 for a rehearsal")
    return target.INTERPRETED


def start(args: argparse.Namespace, description: str) -> tuple[torch.device, dict[str, str]]:
    """Prints the machine, and the description's second paragraph."""
    device = torch.empty(0, device=args.device or default_device()).device  # with its index
    machine = describe_machine(device)
    print("\n".join(f"{key}: {value}" for key, value in machine.items()))
    print("\n" + description.split("\n\n")[1].strip())
    torch.manual_seed(0)
    return device, machine
