"""Trains the same LoRA with TRL's SFT, patched and stock, and compares the losses step by step.

The text is the paragraphs of Python's language reference, two in a batch and cut at 128 tokens. The
LoRA has rank 16 on every NF4 layer, and the model is in float32. The two runs follow each other, so
their times are not interleaved: bench/training.py has the ratios.
"""

import json
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import command
import nf4fuse
from random_models import count
from training import quieten
from training_work import lora_config

Curve = dict[str, list[float]]  # "seconds" and "loss", after each step
_SMOOTHED_STEPS = 10


class Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.curve: Curve = {"seconds": [], "loss": []}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.curve["seconds"].append(time.perf_counter() - self._start)
            self.curve["loss"].append(logs["loss"])


def train(name: str, steps: int, device: torch.device, patches: bool) -> Curve:
    nf4fuse.unpatch(model := nf4fuse.load(name, dtype=torch.float32, device_map=device))
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora_config(dropout=0.0))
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


def plot(path: Path, title: str, curves: dict[str, Curve]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_time, by_step = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    styles = {"color": "C0", "linewidth": 2.5}, {"color": "C1", "linewidth": 1.2}
    for (name, curve), style in zip(curves.items(), styles, strict=True):
        losses = curve["loss"]
        windows = [losses[max(0, i + 1 - _SMOOTHED_STEPS) : i + 1] for i in range(len(losses))]
        means = [sum(window) / len(window) for window in windows]
        label = f"{name}, {curve['seconds'][-1]:.0f} s"
        by_time.plot(curve["seconds"], means, label=label, **style)
        by_step.plot(range(1, len(means) + 1), means, **style)
    by_time.set(xlabel="seconds", ylabel=f"loss, mean of {_SMOOTHED_STEPS} steps")
    by_step.set(xlabel="step")
    by_time.legend()
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=count, default=200, help="default: 200")
    command.add_plot(parser)
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    quieten()
    datasets.disable_progress_bars()
    curves = {
        "nf4fuse": train(args.model, args.steps, device, patches=True),
        "bitsandbytes": train(args.model, args.steps, device, patches=False),
    }
    ours, stock = (torch.tensor(curve["loss"]) for curve in curves.values())
    for name, curve in curves.items():
        print(f"{name}: {curve['seconds'][-1]:.0f} s")
    difference = (ours - stock).abs()
    print(
        f"the losses differ by {difference.mean():.4f} on average, {difference.max():.4f} at most"
    )
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "results": curves}, indent=1) + "\n")
    if args.plot:
        title = f"QLoRA on {Path(args.model).name} in float32, {machine.get('gpu', machine['cpu'])}"
        plot(args.plot, title, curves)


if __name__ == "__main__":
    main()
