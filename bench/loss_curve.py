"""Trains the same LoRA with TRL's SFT, patched and stock, and compares the losses step by step.

The text is the paragraphs of Python's language reference, two in a batch and cut at 128 tokens. The
LoRA has rank 16 on every NF4 layer, and the model is in float32. The two runs follow each other, so
their times are not interleaved: bench/training.py has the ratios.
"""

import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import nf4fuse
from harness import command, models
from harness.trainers import lora_config

Curve = dict[str, list[float]]  # "elapsed" seconds and "loss", after each step


class Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.curve: Curve = {"elapsed": [], "loss": []}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.curve["elapsed"].append(round(time.perf_counter() - self._start, 2))
            self.curve["loss"].append(round(logs["loss"], 5))


def train(name: str, steps: int, device: torch.device, patches: bool) -> Curve:
    model = models.Source(name, is_random=False).stock("float32", device)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora_config())
    paragraphs = [
        each for text in topics.values() for each in text.split("\n\n") if len(each) > 200
    ]
    rows = datasets.Dataset.from_dict({"text": list(dict.fromkeys(paragraphs))})
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            output_dir=folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            max_length=128,
            learning_rate=1e-3,
            logging_steps=1,
            bf16=False,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(recorder := Recorder())
        if patches:
            nf4fuse.patch(trainer, strict=True)
        trainer.train()
    return recorder.curve


def main() -> None:
    parser = command.parser(__doc__, seconds=None)
    parser.add_argument("model", nargs="?", default=command.SMALL_MODEL)
    parser.add_argument("--steps", type=command.count, default=200, help="default: 200")
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    datasets.disable_progress_bars()
    labels = {"model": models.title_of(args.model), "dtype": "float32", "work": "SFT"}
    for name in ("nf4fuse", "bitsandbytes"):
        curve = train(args.model, args.steps, device, patches=name == "nf4fuse")
        results.keep([labels | {"contender": name} | curve])
        print(f"{name}: {curve['elapsed'][-1]:.0f} s")
    ours, stock = (torch.tensor(row["loss"]) for row in results.rows)
    gaps = (ours - stock).abs()
    print(f"the losses differ by {gaps.mean():.4f} on average, and by {gaps.max():.4f} at most")


if __name__ == "__main__":
    main()
