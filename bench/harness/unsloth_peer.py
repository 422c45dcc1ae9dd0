"""Runs steps of trainers.py on Unsloth, for `bench/training.py --unsloth`.

It runs in Unsloth's own environment. Its arguments are a checkpoint, a dtype and the Options as
JSON. For each line that it reads, it writes one with a step's seconds.
"""

import json
import os
import sys

os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # where its banners go

import torch  # noqa: E402
from unsloth import FastLanguageModel  # noqa: E402, which must come before transformers

from . import trainers  # noqa: E402


def main() -> None:
    name, dtype, settings = sys.argv[1:]
    options = trainers.Options(*json.loads(settings))
    # On a CPU it loads floats if they fit, and recomputes no layer if rows of this length do.
    length = options.long_tokens if options.work == "long" else 512
    model, _ = FastLanguageModel.from_pretrained(
        name, dtype=getattr(torch, dtype), load_in_4bit=True, max_seq_length=length
    )
    model = FastLanguageModel.get_peft_model(
        model,
        r=trainers.RANK,
        lora_alpha=trainers.RANK,
        use_gradient_checkpointing=options.checkpointing and "unsloth",
    )
    trainers.randomise_loras(model)
    step = trainers.Step(model, options)
    for _ in sys.stdin:
        print(step(), file=answers)


if __name__ == "__main__":
    main()
