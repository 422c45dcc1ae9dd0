"""Puts a PEFT adapter on a model: all of it, or an error that names what does not fit."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...checks import require_extra
from ..multimodal import text_uses
from .faults import reporting, some_of
from .sources import Source

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FILES = ("adapter_config.json", *_WEIGHT_FILES)
# With any other, PEFT takes part of the base's weights out while it loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def why_not_plain(config: Any) -> str | None:
    """Why PEFT's settings are not those of a LoRA that leaves the base alone, or None."""
    from peft import LoraConfig

    if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
        return "it is no plain LoRA"
    if config.layer_replication:
        return "it repeats layers"
    if config.init_lora_weights not in _PLAIN_STARTS:
        return f"its init_lora_weights is {config.init_lora_weights!r}"
    return None


class Adapter:
    """The files of a PEFT adapter, with the shapes of their tensors by name."""

    def __init__(self, source: Source) -> None:
        require_extra("hf", "peft")
        from peft import load_peft_weights

        self._source = source
        if not any(map(source.file, _WEIGHT_FILES)):  # PEFT would blame a malformed hub name
            raise FileNotFoundError(f"the adapter {source.name} has no {_WEIGHT_FILES[0]}")
        tensors: dict[str, Tensor] = load_peft_weights(source.name, "cpu", **source.options)
        self.shapes = {key: tensor.shape for key, tensor in tensors.items()}

    @property
    def is_for_text_class(self) -> bool:
        """Whether it was made on a multimodal checkpoint's language model, loaded by itself."""
        return any(key.startswith("base_model.model.model.layers.") for key in self.shapes)

    def wrap(self, model: Any, key: str = "default") -> Any:
        """A PeftModel around the model, with this adapter under that key."""
        from peft import PeftModel

        self._add_tokens(model)
        with self._loading():
            tuned = PeftModel.from_pretrained(model, self._source.name, key, **self._source.options)
        return self.add_to(tuned, key)  # again, since only that gives a report

    def add_to(self, tuned: Any, key: str) -> Any:
        """Adds the adapter to a PeftModel, under that key."""
        with self._loading():
            report = tuned.load_adapter(self._source.name, key, **self._source.options)
        self._check_report(tuned.get_base_model(), report)
        return tuned

    def load_in_place(self, model: Any, adapter_name: str | None) -> None:
        """Loads it with no PeftModel, as transformers does for one in the model's own folder."""
        with reporting():
            report = model.load_adapter(self._source.name, adapter_name, dtype=model.dtype)
            self._check_report(model, report)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")
                yield
        except (KeyError, RuntimeError) as error:  # for a tensor that is missing, or a wrong shape
            if not re.search("size mismatch", str(error)) and isinstance(error, RuntimeError):
                raise
            name = self._source.name
            lines = str(error).splitlines()
            cause = f"it lacks {error}" if isinstance(error, KeyError) else lines[1].strip()
            raise ValueError(f"the adapter {name} does not fit the model: {cause}") from error

    def _check_report(self, model: Any, report: Any) -> None:
        name = self._source.name
        faults = []
        if unexpected := [key for key in report.unexpected_keys if not self._is_second_copy(key)]:
            faults.append(f"the model has no place for {some_of(unexpected)}")
        if missing := [key for key in report.missing_keys if text_uses(model, key)]:
            faults.append(f"it lacks {some_of(missing)}")
        if faults:
            raise ValueError(f"the adapter {name} does not fit the model: {'; '.join(faults)}")

    def _is_second_copy(self, key: str) -> bool:
        """With a whole embedding or head, PEFT saves one of `modules_to_save` under two keys."""
        first = key.replace(".modules_to_save.", ".")
        return first != key and first in self.shapes

    def _add_tokens(self, model: Any) -> None:
        """An adapter that changed the vocabulary has the whole embedding, or the whole head."""
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        names = {module: path.rpartition(".")[2] for path, module in model.named_modules()}
        rows = {module: self._rows(names[module]) for module in (embedding, head) if module}
        count = rows[embedding] or rows.get(head)
        if count is None or count == len(embedding.weight):
            return
        before = len(embedding.weight)
        is_tied = head and head.weight is embedding.weight
        model.resize_token_embeddings(count, mean_resizing=False)
        resized = model.get_input_embeddings(), model.get_output_embeddings()
        for (module, own), new in zip(rows.items(), resized, strict=False):
            if own is None and not is_tied and count > before:
                # Training began there too: transformers draws new rows very close to the mean.
                new.weight.data[before:] = new.weight.data[:before].mean(0, dtype=torch.float32)
                message = f"the adapter lacks {names[module]}, so its new tokens get the mean there"
                warnings.warn(message, stacklevel=4)

    def _rows(self, layer: str) -> int | None:
        pattern = (
            rf"\.{re.escape(layer)}(\.token_adapter)?(\.base_layer|\.original_module)?\.weight$"
        )
        return next((s[0] for key, s in self.shapes.items() if re.search(pattern, key)), None)
