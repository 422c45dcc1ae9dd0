"""Times the fused Q, K, V projection with rotary against its peers.

"error" is the RMS error against float64, over the output's RMS. GB/s counts the contender's own
weights. "unfused" is three calls of our `linear`, with rotary in PyTorch as for every peer.
"""

import torch

from harness import charts, command
from harness.machine import DTYPE_NAMES
from harness.qkv_contenders import SHAPES, Workload
from harness.results import race


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--tokens", nargs="+", type=command.count, help="default: 1 8 64 256; GPUs add 1024")
    add("--plot", type=command.chart_file, metavar="FILE", help="save a chart, such as qkv.png")
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    on_gpu = device.type == "cuda"
    counts = [1, 8, 64, 256, 1024] if on_gpu else [1, 8, 64, 256]
    modes = ["eager", "graph"] if on_gpu else ["eager"]
    for name in args.shapes:
        workload = Workload(SHAPES[name], device)
        contenders = [workload.ours(), *workload.peers()]
        for tokens in args.tokens or ([1] if name == "Llama-2-70B" else counts):
            rows = race(workload.entries(contenders, tokens), tokens, device, args.seconds, modes)
            work = f"{tokens} token{'s' * (tokens > 1)}"
            results.add(rows, name, DTYPE_NAMES[workload.dtype], work)
    if args.plot:
        charts.qkv(results.machine, results.rows).savefig(args.plot)


if __name__ == "__main__":
    main()
