"""Times one server whose clients all ask one adapter, or are split between two.

The adapters are random LoRAs of rank 16 on every linear layer. Each reply is checked against
`generate` on the model with that adapter alone. "our lead" is how many times faster the first row
is than that row.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import command
import nf4fuse
import results
from packer_lists import Prompts, random_prompts
from random_models import count
from server import NO_SHORTCUTS, ask, serving

_NAMES = "a", "b"


def save_adapter(name: str, folder: Path) -> None:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(nf4fuse.load(name, device_map="cpu"), config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder)


def clients(
    url: str, names: list[str], prompts: Prompts, expected: dict[str, Prompts], new_tokens: int
) -> Callable[[], object]:
    """Each sends one prompt, to the adapters in turn."""

    def one(place: int) -> None:
        name = names[place % len(names)]
        (new,) = ask(url, [prompts[place]], model=name, tokens_to_generate=new_tokens)
        if new != expected[name][place]:
            raise ArithmeticError("a reply differs from that of its adapter alone")

    def call() -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(one, range(len(prompts))))

    return call


def main() -> None:
    parser = command.parser(__doc__, seconds=20)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=count, default=8, metavar="N")
    parser.add_argument("--new-tokens", type=count, default=64, metavar="N")
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    expected: dict[str, Prompts] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in _NAMES:
            save_adapter(args.model, path := Path(folder, name))
            options = {"dtype": torch.float32, "device_map": {"": device}}
            model = nf4fuse.load(args.model, adapter=path, **options)
            size = model.config.vocab_size
            prompts = [[i % size for i in row] for row in random_prompts(args.clients, median=24)]
            made = nf4fuse.generate(model, None, prompts, max_new_tokens=args.new_tokens)
            expected[name] = [each.tokens for each in made]
        flags = [f"--adapter={name}={Path(folder, name)}" for name in _NAMES]
        with serving(args.model, device, *NO_SHORTCUTS, *flags) as url:
            entries = []
            for title, names in (("one adapter", _NAMES[:1]), ("two adapters", _NAMES)):
                call = clients(url, list(names), prompts, expected, args.new_tokens)
                tokens = sum(len(expected[names[i % len(names)]][i]) for i in range(len(prompts)))
                entries.append(results.Entry(title, [call], 0, None, repeats=tokens))
            rows = results.race(entries, 1, torch.device("cpu"), args.seconds)
    results.show(f"{args.clients} clients", rows)
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
