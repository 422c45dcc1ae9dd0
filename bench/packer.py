"""Times the packer against sorting and padding, and generation by micro-batch size.

"our lead" is how many times faster the first row is than that row; under 1 is a loss. "padding" is
the share of the batches' places that hold no prompt's token.
"""

import importlib.util

import command
import packer_job
import packer_lists
import packer_model
import results


def main() -> None:
    parser = command.parser(__doc__, seconds=5)
    parts = ["lists", "model", "job"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--prompts", nargs="+", type=int, default=[10_000, 100_000], metavar="N")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 4, 16], metavar="M")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = command.parse(parser)
    if min(args.prompts + args.sizes) < 1:
        parser.error("--prompts and --sizes must be positive")
    device, machine = command.start(args, __doc__)

    rows = packer_lists.race(args.prompts, args.seconds) if "lists" in args.parts else []
    if all(map(importlib.util.find_spec, ("transformers", "accelerate", "bitsandbytes"))):
        if "model" in args.parts:
            rows += packer_model.race(args.model, args.sizes, device, args.seconds)
        if "job" in args.parts:
            rows += packer_job.measure(args.prompts)
    else:
        print("\nThe model and the file job are skipped: pip install 'nf4fuse[hf]'")
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
