"""The time and peak memory of `nf4fuse score` by a file's length.

The model is a miniature one, so that the job's own cost shows.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from packer_lists import random_prompts
from results import Row

_VOCABULARY = 256


def _save_model(folder: Path) -> None:
    import tokenizers
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=1, **sizes)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = {str(token): token for token in range(_VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def _run(folder: Path, count: int) -> Row:
    source, target = folder / f"{count}.in.jsonl", folder / f"{count}.out.jsonl"
    with source.open("w") as file:
        for prompt in random_prompts(count, median=24):
            print(json.dumps({"prompt": [i % _VOCABULARY for i in prompt]}), file=file)
    # The child reports its own peak. That of `getrusage` would start at this process's.
    program = "import sys; from nf4fuse.cli import main; code = main(sys.argv[1:]); "
    program += "print(open('/proc/self/status').read()); sys.exit(code)"
    arguments = ["score", folder, "--input", source, "--output", target, "--device", "cpu"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode or len(target.read_bytes().splitlines()) != count:
        raise ArithmeticError(f"the job of {count} prompts failed: {done.stderr}")
    peak = 1024 * int(done.stdout.split("VmHWM:")[1].split()[0])
    return {"prompts": count, "contender": "nf4fuse score", "seconds": seconds, "peak_bytes": peak}


def measure(counts: Sequence[int]) -> list[Row]:
    if not os.path.exists("/proc/self/status"):
        print("\nA file job's memory is measured on Linux only.")
        return []
    print(f"\nnf4fuse score, a whole process each\n  {'prompts':>9}{'s':>9}{'peak MB':>9}")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        _save_model(Path(folder))
        for count in counts:
            rows.append(row := _run(Path(folder), count))
            print(f"  {count:9,}{row['seconds']:9.1f}{row['peak_bytes'] / 1e6:9.0f}", flush=True)
    return rows
