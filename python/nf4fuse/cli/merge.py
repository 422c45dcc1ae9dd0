"""`nf4fuse merge`: saves an adapter merged into its decoded NF4 base, in floats or in NF4."""

import argparse
import contextlib
import copy
import warnings
from pathlib import Path

import torch

from ..checks import require_extra
from ..hf.loading.api import compute_in_own_dtype
from ..hf.loading.faults import some_of
from ..hf.loading.merging import Merge, check_mergeable, one_thread
from ..hf.loading.sources import Source
from ..hf.weights.fitting import format_size
from ..hf.weights.shards import save_floats
from . import model as model_arguments
from . import saving


def run(args: argparse.Namespace) -> None:
    folder = saving.new_folder(args.folder)
    base, adapter = _sources(args)
    with saving.appearing_whole(folder) as draft:
        tokenizer = model_arguments.load_tokenizer(args)
        dtype = _saved_dtype(args)
        with saving.progress():
            merge = Merge(_load(args))
            _warn_of_rounding(merge, dtype)
            if args.nf4:
                model = merge.in_nf4(dtype)
                compute_in_own_dtype(model)
                with saving.writing(folder):
                    model.save_pretrained(draft)
            else:
                _save_floats(merge, dtype, draft, folder)
        with saving.writing(folder):
            tokenizer.save_pretrained(draft)
            saving.copy_processor_files(base, draft)
            saving.copy_processor_files(adapter, draft)
        size = format_size(saving.weights_size(Source(str(draft), {})))
    kind = f"NF4{saving.loader_note(merge.model)}" if args.nf4 else args.dtype or "float32"
    print(f"saved {folder}: {size} in {kind}")


def _sources(args: argparse.Namespace) -> tuple[Source, Source]:
    base, adapter = model_arguments.sources(args)
    if Path(base.name, "adapter_config.json").exists():
        raise ValueError(
            f"{base.name} holds both a model and an adapter; give the adapter a folder of its own"
        )
    if adapter is None:
        raise ValueError(f"{args.model} is no adapter: it has no adapter_config.json")
    require_extra("hf", "peft")
    with model_arguments.naming(adapter.name):
        check_mergeable(adapter)
    return base, adapter


def _saved_dtype(args: argparse.Namespace) -> torch.dtype:
    if args.dtype:
        dtype: torch.dtype = getattr(torch, args.dtype)
        return dtype
    if args.nf4:
        return model_arguments.load_config(args).dtype or torch.float32
    return torch.float32


def _load(args: argparse.Namespace) -> torch.nn.Module:
    """Loads in float32, which holds the adapter's values and leaves the base's codes the same."""
    in_float32 = copy.copy(args)
    in_float32.dtype = "float32"
    # The offset of nested scales is a sum. PEFT draws weights before it reads the adapter's.
    threads = one_thread() if args.nested else contextlib.nullcontext()
    with threads, torch.random.fork_rng(devices=[]):
        model: torch.nn.Module = model_arguments.load_to_save(in_float32)
    return model


def _warn_of_rounding(merge: Merge, dtype: torch.dtype) -> None:
    """Warns if saving in 16 bits may erase the LoRA of a layer that is not in NF4.

    Weights that were 16-bit floats round back to themselves. NF4's levels lie between those.
    """
    if merge.float_layers and dtype is not torch.float32:
        layers = some_of(merge.float_layers)
        message = f"{dtype} may round away the LoRA of {layers}; --dtype float32 keeps it"
        warnings.warn(message, stacklevel=1)


def _save_floats(merge: Merge, dtype: torch.dtype, draft: Path, folder: Path) -> None:
    merge.set_config_dtype(dtype)
    with saving.writing(folder):
        save_floats(merge.model, lambda name: merge.cast(name, merge.floats(name), dtype), draft)
