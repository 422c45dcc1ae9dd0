"""Times the fused Q, K, V projection with rotary against its peers.

"our lead" is how many times faster nf4fuse is than that row; under 1 is a loss. "error" is the RMS
error against float64, over the output's RMS. GB/s counts the contender's own weights.
"""

import argparse

import torch

import command
import results
from contenders import SHAPES, Workload, missing_peers


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, help="default: 1 8 64 256; GPUs add 1024")
    command.add_plot(parser)
    args = command.parse(parser)
    if args.tokens and min(args.tokens) < 1:
        parser.error(f"--tokens must be positive, got {min(args.tokens)}")
    return args


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    device, machine = command.start(args, __doc__)
    on_gpu = device.type == "cuda"
    counts = [1, 8, 64, 256, 1024] if on_gpu else [1, 8, 64, 256]
    modes = ["eager", "graph"] if on_gpu else ["eager"]
    if missing := missing_peers():
        print(f"\nNot installed, and so skipped: {', '.join(missing)}")
    rows = []
    for name in args.shapes:
        workload = Workload(SHAPES[name], device)
        ours, peers = workload.ours(), workload.peers()
        title = f"{name} ({workload.shape.hidden} to {sum(workload.shape.rows)})"
        for tokens in args.tokens or ([1] if name == "Llama-2-70B" else counts):
            found = results.compare(workload, [ours, *peers], tokens, args.seconds, modes)
            results.show(title, found)
            rows += [{"shape": name, **row} for row in found]
            if args.json:  # as we go, so that a run that is cut short keeps what it has
                results.save(args.json, machine, rows)
    if args.plot:
        results.plot_lines(args.plot, machine, rows)


if __name__ == "__main__":
    main()
