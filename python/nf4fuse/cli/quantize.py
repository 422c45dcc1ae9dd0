"""`nf4fuse quantize`: saves a model in NF4, with its experts and its tokenizer."""

import argparse

from ..hf.loading.api import compute_in_own_dtype
from ..hf.loading.sources import Source
from ..hf.weights.fitting import format_size
from . import model as model_arguments
from . import saving


def run(args: argparse.Namespace) -> None:
    folder = saving.new_folder(args.folder)
    source, adapter = model_arguments.sources(args)
    if adapter:
        raise ValueError(
            f"{args.model} is an adapter; quantize its base model, {source.name}, or use "
            "`nf4fuse merge --nf4`"
        )
    with saving.appearing_whole(folder) as draft:
        tokenizer = model_arguments.load_tokenizer(args)
        with saving.progress():
            model = model_arguments.load_to_save(args)
            compute_in_own_dtype(model)
            with saving.writing(folder):
                model.save_pretrained(draft)
                tokenizer.save_pretrained(draft)
                saving.copy_processor_files(source, draft)
        before = format_size(saving.weights_size(source))
        after = format_size(saving.weights_size(Source(str(draft), {})))
    print(f"saved {folder}: {before} before, {after} after{saving.loader_note(model)}")
