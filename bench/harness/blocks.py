"""The blocks of figures in README.md and docs/benchmarks.md. Each function gives one's Markdown."""

import statistics
import textwrap

from . import tables
from .saved import Saved
from .tables import (
    Row,
    against_peers,
    best,
    cells,
    duration,
    markdown,
    megabytes,
    ratio,
    speed,
    speedup,
    subject,
    times,
)

_TRAINED = "generate-135M", "generate-1.7B"
_RANDOM = "generate-8B", "generate-Qwen3.5", "generate-Gemma-4"
_TRAINING = "training-135M", "training-long", "training-1.7B"
_GENERATORS = "bitsandbytes", "llama.cpp"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False) + "\n"


def _bullets(*items: str) -> str:
    options = {"initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False}
    return "".join(textwrap.fill(item, 100, **options) + "\n" for item in items)


def _elsewhere(saved: Saved, question: str, peer: str) -> list[Row]:
    """Other machines' results, from the smallest speed-up to the largest."""
    rows = tables.grouped(saved.other_machines, "question", "peer")[question, peer]
    return sorted(rows, key=lambda row: row["speedup"])


def _times_elsewhere(row: Row) -> str:
    """Some were kept with one decimal, and get no second one."""
    value = row["speedup"]
    return f"{value:.1f}x" if 1 < value < 2 and value == round(value, 1) else times(value)


def _least(saved: Saved, question: str, peer: str) -> str:
    row = _elsewhere(saved, question, peer)[0]
    return f"{_times_elsewhere(row)} on {row['machine']} ({subject(row)}; {row['work']})"


def pitch(saved: Saved) -> str:
    training = saved.race("training-1.7B", "SFT, 4 padded")
    decode = saved.race("generate-1.7B", "decode, batch 1")
    return _paragraph(
        f"On {saved.cpu}, {training[0]['model']} trains **{speedup(training, 'bitsandbytes')}** as "
        f"fast as with bitsandbytes alone, in {training[0]['dtype']}. In {decode[0]['dtype']}, "
        f"`nf4fuse.generate` runs it **{speedup(decode, 'bitsandbytes')}** as fast as "
        f"bitsandbytes, and **{speedup(decode, 'llama.cpp')}** as fast as llama.cpp."
    )


def smaller_gains(saved: Saved) -> str:
    training = _elsewhere(saved, "a training step", "bitsandbytes")[0]
    (decode,) = _elsewhere(saved, "decode in transformers' loop", "bitsandbytes")
    return _paragraph(
        "bitsandbytes has a fused kernel for CPUs with AVX512-BF16, which Ice Lake lacks. On AMD's "
        f"{training['machine']}, an earlier build trained {training['model']} "
        f"{times(training['speedup'])} as fast as bitsandbytes ({training['dtype']}). With both in "
        f"transformers' own loop, it generated {times(decode['speedup'])} as fast "
        f"({subject(decode)})."
    )


def core(saved: Saved) -> str:
    races = [
        saved.race("qkv", work, "Llama-3-8B") for work in ("1 token", "8 tokens", "256 tokens")
    ]
    peers = "bitsandbytes", "dense"
    lines = [[race[0]["work"], *cells(race, peers)] for race in races]
    table = markdown([f"{subject(races[0][0])}: tokens/s (our speed-up)", "nf4fuse", *peers], lines)
    error = _paragraph(
        f"In {races[0][0]['dtype']} the error against float64 is {races[0][0]['error']:.0e} of the "
        "output's RMS."
    )
    return f"{table}\n{error}"


def packer(saved: Saved) -> str:
    lists = saved.race("packer", "100,000 prompts")
    model = saved.race("packer", "micro-batches of 4")
    return _paragraph(
        f"It packs {lists[0]['work']} in {duration(lists[0]['seconds'])}, which is "
        f"{speedup(lists, 'pad_sequence')} as fast as sorting and `pad_sequence`. Prompts of mixed "
        f"lengths, in {model[0]['work']}, are continued {speedup(model, 'bitsandbytes')} as fast "
        f"as by transformers with bitsandbytes ({subject(model[0])})."
    )


def losses(saved: Saved) -> str:
    decode = saved.race("generate-135M", "decode, batch 1")
    llama_cpp = best(decode, "llama.cpp")
    own = best(decode, "nf4fuse, model.generate")
    loop = best(decode, "nf4fuse, in transformers' loop")
    attention = min(saved.races("attention"), key=lambda race: ratio(race[0], best(race, "SDPA")))
    memory = saved.race("memory-1.7B", "peak memory")
    return _bullets(
        "For one sequence, llama.cpp is faster on some CPUs. Our worst is "
        f"{_least(saved, 'decode, batch 1', 'llama.cpp')}.",
        "Python between the steps slows a small model. With a logits processor, `model.generate` "
        f"has {times(ratio(own, llama_cpp))} of llama.cpp's speed. transformers' own loop over a "
        f"patched model has {times(ratio(loop, llama_cpp))} ({subject(own)}).",
        "Where a CPU has arithmetic in bfloat16, peers can be faster at Q, K and V. Against "
        f"bitsandbytes, our worst is {_least(saved, 'Q, K and V', 'bitsandbytes')}. Against dense "
        f"weights, it is {_least(saved, 'Q, K and V', 'dense')}.",
        f"One small call of `attention` is slower than torch's: {speedup(attention, 'SDPA')} at "
        f"worst ({subject(attention[0])}; {attention[0]['work']}).",
        f"Generation takes more memory: {megabytes(memory[0])} at its peak, against "
        f"{megabytes(best(memory, 'bitsandbytes'))} for bitsandbytes and "
        f"{megabytes(best(memory, 'llama.cpp'))} for llama.cpp ({subject(memory[0])}).",
    )


def machine(saved: Saved) -> str:
    facts = saved.machine
    names = "torch", "transformers", "bitsandbytes", "trl", "llama-cpp-python", "onnxruntime"
    libraries = ", ".join(f"{name} {facts[name]}" for name in names)
    return _paragraph(
        f"All figures are from {saved.cpu}, in a shared virtual machine, with our kernels for "
        f"`{facts['kernels']}`. The libraries are {libraries}."
    )


def summary(saved: Saved) -> str:
    chosen = [
        ("training-135M", "SFT, 4 padded", ""),
        ("training-135M", "GRPO", ""),
        ("training-1.7B", "SFT, 4 padded", ""),
        ("generate-135M", "decode, batch 1", ""),
        ("generate-135M", "decode, batch 32", ""),
        ("generate-1.7B", "decode, batch 1", ""),
        ("generate-1.7B", "decode, batch 8", ""),
        ("generate-1.7B", "prefill", ""),
        ("generate-8B", "decode, batch 1", ""),
        ("qkv", "1 token", "Llama-3-8B"),
    ]
    lines = []
    for name, work, model in chosen:
        race = saved.race(name, work, model)
        title = "Q, K and V alone, " * (name == "qkv") + race[0]["work"]
        lines.append([subject(race[0]), title, *cells(race, _GENERATORS)])
    return markdown(["Model", "Work", "nf4fuse", *_GENERATORS], lines)


def generation(saved: Saved) -> str:
    return against_peers(saved.races(*_TRAINED, *_RANDOM), _GENERATORS)


def ways_to_generate(saved: Saved) -> str:
    names = "nf4fuse, model.generate", "nf4fuse, in transformers' loop"
    lines = []
    for race in saved.races(*_TRAINED):
        rows = [best(race, name) for name in names]
        if any(rows):
            speeds = [speed(row) if row else "" for row in (race[0], *rows)]
            lines.append([subject(race[0]), race[0]["work"], *speeds])
    header = "`nf4fuse.generate`", "`model.generate`", "`forward`, in transformers' loop"
    return markdown(["Model", "Work", *header], lines)


def generation_memory(saved: Saved) -> str:
    races = saved.races("memory-135M", "memory-1.7B", measure="peak_bytes")
    return tables.peak_memory(races, _GENERATORS)


def training(saved: Saved) -> str:
    return against_peers(saved.races(*_TRAINING), ["bitsandbytes", "Unsloth"])


def training_memory(saved: Saved) -> str:
    return tables.peak_memory(saved.races(*_TRAINING, measure="peak_bytes"), ["bitsandbytes"])


def training_accuracy(saved: Saved) -> str:
    errors = [race[0]["error"] for race in saved.races(*_TRAINING) if race[0]["error"]]
    ours, stock = saved.rows("loss-curve")
    gaps = [abs(a - b) for a, b in zip(ours["loss"], stock["loss"], strict=True)]
    return _paragraph(
        f"Our gradients differ from stock's by {min(errors):.1e} to {max(errors):.1e} of their "
        f"RMS. In [a run of {len(gaps)} steps](training.md) on {subject(ours)}, the two losses "
        f"differ by at most {max(gaps[:20]):.4f} in the first 20 steps. Training then amplifies "
        f"the rounding: over the whole run they differ by {statistics.fmean(gaps):.3f} on average, "
        f"and by {max(gaps):.3f} at most."
    )


def qkv(saved: Saved) -> str:
    peers = "bitsandbytes", "dense", "onnxruntime", "nf4fuse unfused"
    return against_peers(saved.races("qkv"), peers)


def qkv_accuracy(saved: Saved) -> str:
    race = saved.race("qkv", "1 token", "Llama-3-8B")
    ours, float32, bfloat16, int4 = (
        f"{best(race, name)['error']:.0e}"
        for name in ("nf4fuse", "dense float32", "dense bfloat16", "onnxruntime int4")
    )
    reading = best(race, "reading the bytes")
    return _paragraph(
        f"For {subject(race[0])}, at one token, the RMS error against float64 is {ours} of the "
        f"output's RMS. Dense float32 has {float32}, bfloat16 {bfloat16}, and onnxruntime's int4 "
        f"{int4}. We read the weights at {race[0]['gigabytes_per_second']:.1f} GB/s, and a plain "
        f"sum over as many bytes runs at {reading['gigabytes_per_second']:.1f} GB/s."
    )


def attention(saved: Saved) -> str:
    races = saved.races("attention")
    works = list(dict.fromkeys(race[0]["work"] for race in races))
    lines: dict[str, list[str]] = {}
    for race in races:
        lines.setdefault(subject(race[0]), []).append(speedup(race, "SDPA"))
    return markdown(["Heads of", *works], ([name, *own] for name, own in lines.items()))


def packing(saved: Saved) -> str:
    peers = "pad_sequence", "tokenizer.pad"
    races = [race for race in saved.races("packer") if best(race, "pad_sequence")]
    lines = [[race[0]["work"], *cells(race, peers, of_times=True)] for race in races]
    return markdown(["Work", "`pack`", *(f"`{peer}`" for peer in peers)], lines)


def micro_batches(saved: Saved) -> str:
    races = [race for race in saved.races("packer") if best(race, "bitsandbytes")]
    return against_peers(races, ["bitsandbytes"])


def serving(saved: Saved) -> str:
    (race,) = saved.races("server")
    lines = [[row["contender"], speed(row), duration(row["latency"])] for row in race]
    return markdown([subject(race[0]), "tokens/s", "A request takes"], lines)


def sampling(saved: Saved) -> str:
    races = saved.races("sampling")
    lines = [[rows[0]["contender"], *map(speed, rows)] for rows in zip(*races, strict=True)]
    return markdown([subject(races[0][0]), *(race[0]["work"] for race in races)], lines)


def drafts(saved: Saved) -> str:
    races = saved.races("shortcuts", "draft-model", "draft-model-sampled")
    return against_peers([race for race in races if not best(race, "without sharing")], ["without"])


def shared_prefixes(saved: Saved) -> str:
    races = [race for race in saved.races("shortcuts") if best(race, "without sharing")]
    return against_peers(races, ["without"], of_times=True)


def experts(saved: Saved) -> str:
    return against_peers(saved.races("experts-Qwen3", "experts-gpt-oss"), ["dense", "llama.cpp"])


def split(saved: Saved) -> str:
    return against_peers(saved.races("split"), ["one rank"])


def quantizing(saved: Saved) -> str:
    return against_peers(saved.races("quantize"), ["bitsandbytes"], of_times=True)


def other_machines(saved: Saved) -> str:
    lines = []
    for question, peer in sorted(tables.grouped(saved.other_machines, "question", "peer")):
        rows = _elsewhere(saved, question, peer)
        least, most = (_times_elsewhere(row) for row in (rows[0], rows[-1]))
        span = " to ".join(dict.fromkeys([least, most]))
        machines = ", and ".join(dict.fromkeys([rows[0]["machine"], rows[-1]["machine"]]))
        dtypes = " and ".join(sorted({row["dtype"] for row in rows}))
        lines.append([f"{question} ({dtypes})", peer, span, machines])
    return markdown(["Work", "Peer", "Our speed-up", "Its ends are from"], lines)


def commands(saved: Saved) -> str:
    lines = [
        [f"`{name}.json`", "`" + run["command"].partition(" --json")[0] + "`"]
        for name, run in saved.runs.items()
    ]
    return markdown(["Results", "Command"], lines)
