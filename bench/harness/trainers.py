"""The trainers of bench/training.py, with their batches. Unsloth's environment imports it too."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

RANK = 16
# The lengths of prompts and of their completions.
_ROWS = (90, 95), (64, 66), (54, 56), (40, 41)
_DOCUMENTS = (84, 86), (61, 64), (53, 55), (39, 40)
_PAIRS = (140, 150, 120), (110, 140, 120)
_GROUP = 8, 64, 64  # samples, and the tokens of their prompt and of each

WORKS = {
    "sft": "SFT, 4 padded sequences",
    "packed": "SFT, 4 packed documents",
    "dpo": "DPO, 2 pairs",
    "grpo": "GRPO, 8 samples",
    "long": "SFT, one long sequence",
    "trainer": "transformers' Trainer, one long sequence",
    "plain": "only the model patched, 4 padded sequences",
}


class Options(NamedTuple):
    work: str
    checkpointing: bool
    autocast: str | None  # the name of a dtype
    long_tokens: int
    device: str
    shrink: int = 1  # divides the other works' lengths
    tokenizer: str | None = None  # of a trained model, which then gets real text for random ids


def lora_config() -> Any:
    import peft

    options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(r=RANK, lora_alpha=RANK, **options)


def randomise_loras(model: Any) -> None:
    """The same values for every contender. PEFT's zeros would hide half of the gradients."""
    generator = torch.Generator().manual_seed(0)
    for matrix in (each for each in model.parameters() if each.requires_grad):
        values = torch.randn(matrix.shape, generator=generator) * 0.2 * matrix.shape[1] ** -0.5
        matrix.data.copy_(values)


class Step(transformers.TrainerCallback):
    """One step of a real trainer: sampling, if any, both passes and the optimizer."""

    def __init__(self, model: Any, options: Options) -> None:
        self.gradients: Tensor | None = None  # of the first step
        self.samples: list[list[int]] = []  # likewise
        self._options = options
        self._vocabulary = model.config.get_text_config().vocab_size
        self._generator = torch.Generator().manual_seed(0)
        self._text = _text_ids(options.tokenizer) if options.tokenizer else None
        self._folder = tempfile.TemporaryDirectory()
        self.tokens = 0
        self.trainer = getattr(self, f"_{options.work}")(model)
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.trainer.add_callback(self)

    def __call__(self) -> float:
        """Its seconds."""
        self.trainer.train()
        return self._end - self._start

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        torch.manual_seed(0)  # so that the contenders draw the same samples
        self._start = self._now()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self.gradients is None:
            trained = (each for each in model.parameters() if each.requires_grad)
            self.gradients = torch.cat([each.grad.flatten().float().cpu() for each in trained])

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end = self._now()

    def _now(self) -> float:
        if self._options.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _arguments(self, kind: Any, rows: int, **others: Any) -> Any:
        options = self._options
        return kind(
            output_dir=self._folder.name,
            max_steps=1,
            learning_rate=0.0,  # so that all steps are alike
            per_device_train_batch_size=rows,
            gradient_checkpointing=options.checkpointing,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            bf16=options.autocast == "bfloat16",
            fp16=options.autocast == "float16",
            use_cpu=options.device == "cpu",
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **others,
        )

    def _ids(self, length: int, shrinks: bool = True) -> list[int]:
        length = max(length // self._options.shrink, 2) if shrinks else length
        if self._text:
            return list(itertools.islice(self._text, length))
        return torch.randint(2, self._vocabulary, (length,), generator=self._generator).tolist()

    def _rows(self, lengths: Sequence[tuple[int, int]]) -> list[dict[str, list[int]]]:
        pairs = [(self._ids(prompt), self._ids(completion)) for prompt, completion in lengths]
        self.tokens = sum(len(a + b) for a, b in pairs)
        return [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in pairs]

    def _long_row(self) -> list[dict[str, list[int]]]:
        ids = self._ids(self._options.long_tokens, shrinks=False)
        self.tokens = len(ids)
        return [{"input_ids": ids, "labels": ids}]

    def _of_trl(self, name: str, model: Any, rows: list[Any], size: int, **settings: Any) -> Any:
        import datasets
        import trl

        datasets.disable_progress_bars()
        given = {"reward_funcs": self._reward} if name == "GRPO" else {}
        return getattr(trl, f"{name}Trainer")(
            model=model,
            args=self._arguments(getattr(trl, f"{name}Config"), size, **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=_tokenizer(self._vocabulary),
            **given,
        )

    def _sft(self, model: Any) -> Any:
        return self._of_trl("SFT", model, self._rows(_ROWS), len(_ROWS))

    def _packed(self, model: Any) -> Any:
        return self._of_trl("SFT", model, self._rows(_DOCUMENTS), 1, packing=True, max_length=512)

    def _long(self, model: Any) -> Any:
        return self._of_trl("SFT", model, self._long_row(), 1, max_length=None)

    def _dpo(self, model: Any) -> Any:
        rows = []
        for lengths in _PAIRS:
            prompt, chosen, rejected = map(self._ids, lengths)
            self.tokens += 2 * len(prompt) + len(chosen) + len(rejected)
            # TRL adds the end token.
            texts = _text(prompt), _text(chosen[1:]), _text(rejected[1:])
            rows.append(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)))
        return self._of_trl("DPO", model, rows, len(rows))

    def _grpo(self, model: Any) -> Any:
        samples, prompt, length = _GROUP
        ids, length = self._ids(prompt), len(self._ids(length))
        self.tokens = samples * (len(ids) + length)
        settings = {"num_generations": samples, "max_completion_length": length}
        settings["generation_kwargs"] = {"min_new_tokens": length}
        return self._of_trl("GRPO", model, [{"prompt": _text(ids)}], samples, **settings)

    def _reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.samples = self.samples or completion_ids
        return [float(row) for row in range(len(completion_ids))]

    def _trainer(self, model: Any, rows: list[Any] | None = None) -> Any:
        rows = rows or self._long_row()
        return transformers.Trainer(
            model=model,
            args=self._arguments(transformers.TrainingArguments, len(rows)),
            train_dataset=rows,
            data_collator=transformers.DataCollatorForSeq2Seq(_tokenizer(self._vocabulary)),
        )

    def _plain(self, model: Any) -> Any:
        return self._trainer(model, self._rows(_ROWS))


def _text_ids(tokenizer: str) -> Iterator[int]:
    """Those of Python's language reference, which every Python has."""
    encode = transformers.AutoTokenizer.from_pretrained(tokenizer).encode
    for text in topics.values():
        yield from encode(text, add_special_tokens=False)


def _text(ids: list[int]) -> str:
    return "".join(f" {each}" for each in ids)


def _tokenizer(vocabulary: int) -> Any:
    """Each id is a word, so that a model of any shape has one."""
    import tokenizers

    words = {"<pad>": 0, "<end>": 1} | {str(each): each for each in range(2, vocabulary)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<end>"
    )
