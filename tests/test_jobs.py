"""`score` and `generate` on files, and resuming them, within one process."""

import contextlib
import errno
import json
import math
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse.cli import job, main
from nf4fuse.jobs import tasks
from nf4fuse.jobs.journal import Journal

PROMPTS = [f"{'ab ' * (i * 5 % 7)}é{i}" for i in range(11)]
SAMPLED = ["--max-new-tokens", "4", "--temperature", "1", "--seed", "3"]
OUTPUT, WORKING = Path("out.jsonl"), Path("out.jsonl.partial")


def write(prompts):
    lines = [p if p.startswith("{") else json.dumps({"text": p}) for p in prompts]
    Path("in.jsonl").write_text("\n".join(lines))


@pytest.fixture
def run(byte_model, tmp_path, monkeypatch, capsys):
    """Runs a command in windows of 4 rows. Gives its standard error, and counts its batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tasks, "WINDOW_ROWS", 4)
    write(PROMPTS)
    compute = job.compute

    def run(*flags, command="generate", model=byte_model, code=0, stop_after=None):
        def counted(*arguments):
            for finished in compute(*arguments):
                if run.batches == stop_after:
                    raise KeyboardInterrupt
                run.batches += 1
                yield finished

        run.batches = 0
        monkeypatch.setattr(job, "compute", counted)
        usual = ["--input", "in.jsonl", "--output", str(OUTPUT), "--micro-batch-size", "2"]
        usual += SAMPLED if command == "generate" else []
        assert main([command, str(model), *usual, *flags]) == (code if stop_after is None else 130)
        run.out, err = capsys.readouterr()
        return err

    return run


@pytest.fixture
def uninterrupted(run):
    run()
    expected = OUTPUT.read_bytes()
    OUTPUT.unlink()
    return expected


def rows(text=None):
    return [json.loads(line) for line in (text or OUTPUT.read_text()).splitlines()]


def test_rows_are_those_of_the_functions(run, byte_model):
    model, tokenizer = nf4fuse.load(byte_model), tiny.byte_tokenizer()
    err = run()
    made = nf4fuse.generate(model, tokenizer, PROMPTS, max_new_tokens=4, temperature=1, seed=3)
    assert rows() == [{"index": i, **vars(completion)} for i, completion in enumerate(made)]
    assert re.search(
        r"11/11.*\n11 prompts in .* 44 tokens, [\d.]+ tokens/s, 0.0% padding.*runner: engine", err
    )
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]

    run("--output", "-", command="score")
    scores = nf4fuse.score(model, tokenizer, PROMPTS)
    assert [row["index"] for row in rows(run.out)] == [*range(11)]
    sums = [sum(each.logprobs) for each in scores]
    assert [row["logprob"] for row in rows(run.out)] == pytest.approx(sums, abs=1e-2)


def test_other_fields_come_back_as_they_were(run):
    others = {"index": "007", "note": "語\u2028\ud800", "deep": [{"a": None}]}
    write([json.dumps(others | {"prompt": [5, 6]})])
    run(command="score")
    assert [(row["index"], row["tokens"], row["input"]) for row in rows()] == [(0, [5, 6], others)]


def test_chat_takes_a_string_or_messages(run):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write(["a", json.dumps({"prompt": messages})])
    run("--chat", command="score")
    texts = [tiny.byte_tokenizer().decode(row["tokens"]) for row in rows()]
    assert texts == ["<s>user:a<s>assistant:", "<s>user:a<s>assistant:b"]


def test_no_quantize_gives_the_float_models_scores(run, byte_model):
    closing = r"2\d\.\d% padding; kernels: stock; runner: transformers, as the model is not patched"
    assert re.search(closing, run("--no-quantize", command="score"))
    model = tiny.transformers.AutoModelForCausalLM.from_pretrained(byte_model)
    (expected,) = nf4fuse.score(model, tiny.byte_tokenizer(), PROMPTS[1:2])
    assert rows()[1]["logprobs"] == pytest.approx(expected.logprobs, abs=1e-4)


def test_no_prompts_give_an_empty_output(run):
    write([])
    run()
    assert (OUTPUT.read_text(), run.batches) == ("", 0)


@pytest.mark.parametrize("done", [0, 1, 2, 5])
def test_a_stopped_job_runs_only_what_is_left(run, uninterrupted, done):
    run(stop_after=done)
    assert not OUTPUT.exists()
    run()
    assert (OUTPUT.read_bytes(), run.batches, WORKING.exists()) == (uninterrupted, 6 - done, False)


@pytest.mark.parametrize(("keep", "left"), [(5, 6), (40, 6), (-1, 3), (-9, 4)])
def test_a_line_cut_short_is_run_again(run, uninterrupted, keep, left):
    run(stop_after=3)
    WORKING.write_bytes(WORKING.read_bytes()[:keep])
    run()
    assert (OUTPUT.read_bytes(), run.batches) == (uninterrupted, left)


def test_a_job_without_a_seed_keeps_the_one_it_drew(run, monkeypatch):
    monkeypatch.setitem(globals(), "SAMPLED", SAMPLED[:-2])
    run(stop_after=1)
    seed = json.loads(WORKING.read_text().splitlines()[0])["seed"]
    run()
    run("--seed", str(seed), "--output", "-")
    assert run.out == OUTPUT.read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a', "is not JSON"), ('{"text": ""}', "is empty"),
        ('{"text": null}', "must be a string or a list of ids"), ('{"text": [1.5]}', "has 1.5"),
        ('{"text": [259]}', "has the id 259"), ('{"text": "\\ud800"}', "must be valid UTF-8"),
        ("a" * 61, "has 61 tokens and up to 4 new ones"),
    ],
    ids=lambda text: text[:16],
)  # fmt: skip
def test_mending_a_later_line_keeps_the_work_done(run, uninterrupted, line, message):
    write([*PROMPTS[:9], line, PROMPTS[10]])
    assert f"error: line 10 of in.jsonl {message}" in run(code=1)
    assert run.batches == 4
    write(PROMPTS)
    assert "3 prompts and 8 resumed" in run()
    assert (OUTPUT.read_bytes(), run.batches) == (uninterrupted, 2)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["other", *PROMPTS[1:]], "the input has changed at line 1 of in.jsonl"),
        ([json.dumps({"text": PROMPTS[0], "id": 1}), *PROMPTS[1:]], "the input has changed"),
        (PROMPTS[:3], "the input has become shorter"),
    ],
)
def test_changed_input_is_noticed_and_nothing_is_lost(run, prompts, message):
    run(stop_after=3)
    before = WORKING.read_bytes()
    write(prompts)
    assert message in run(code=1)
    assert (WORKING.read_bytes(), run.batches, OUTPUT.exists()) == (before, 0, False)


def test_a_line_that_is_still_to_be_run_may_change(run):
    run(stop_after=1)
    write(["o", *PROMPTS[1:]])
    assert "warning: the input has changed before line 2 of in.jsonl" in run()
    run("--output", "-")
    assert run.out == OUTPUT.read_text()


@pytest.mark.parametrize(("backend", "is_shared"), [("cpu", True), ("reference", False)])
def test_batches_share_prefixes_only_where_that_keeps_the_bits(
    run, monkeypatch, backend, is_shared
):
    from nf4fuse.engine.paged import engine as runner

    starts, flatten = [], runner.flatten
    monkeypatch.setattr(runner, "flatten", lambda *a: starts.append(a[0][0].start) or flatten(*a))
    write([f"{'ab ' * 9}{i}" for i in range(6)])  # two windows
    with tiny.on_backend(backend):
        run("--micro-batch-size", "1", command="score")
    assert starts[1:] == [0] + [26 * is_shared] * 5  # after the trial of loading


def test_drafts_change_no_row(run, uninterrupted):
    run("--draft-tokens", "0")
    assert OUTPUT.read_bytes() == uninterrupted
    assert "--draft-tokens must not be negative" in run("--draft-tokens", "-2", code=1)


def test_running_out_of_memory_gives_advice(run, monkeypatch):
    monkeypatch.setattr("nf4fuse.engine.paged.engine.flatten", lambda *_: torch.empty(2**60))
    assert "out of memory in the batch of line 2" in run(command="score", code=1)


def test_nothing_runs_until_rows_far_ahead_have_met_their_input(run):
    """As when one rank was slow, and another went on."""
    run(stop_after=4)
    header, _, *rest = WORKING.read_text().splitlines(keepends=True)
    WORKING.write_text("".join([header, *rest]))
    write([*PROMPTS[:7], "other", *PROMPTS[8:]])
    assert "has changed at line 8" in run(code=1)
    assert run.batches == 0


def test_changed_settings_are_noticed(run):
    run(stop_after=1)
    for flags in (["--max-new-tokens", "5"], ["--seed", "4"], ["--stop", "a"], ["--top-p", "0.5"]):
        assert f"({flags[0]} from" in run(*flags, code=1)
    for flags in (["--chat"], ["--dtype", "bfloat16"], ["--no-quantize"], ["--quantize-experts"]):
        assert f"({flags[0]} from" in run(*flags, code=1)
    assert "the command from 'generate' to 'score'" in run(command="score", code=1)
    assert re.search("warning: .*--micro-batch-size from 2 to 3", run("--micro-batch-size", "3"))
    assert [row["index"] for row in rows()] == [*range(11)]


def test_a_model_is_known_by_its_contents(run, byte_model):
    run(stop_after=1)
    moved = shutil.copytree(byte_model, Path("moved"))
    weights = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(
        weights[:-2] + bytes([weights[-2] ^ 1]) + weights[-1:]
    )
    assert "the model's files from" in run(model=moved, code=1)
    (moved / "model.safetensors").write_bytes(weights)
    (moved / "added_tokens.json").write_text('{"</s>": 2}')
    assert "the model's files from" in run(model=moved, code=1)
    (moved / "added_tokens.json").unlink()
    assert "2 resumed" in run(model=moved)


def test_an_output_is_replaced_only_on_request(run, uninterrupted):
    OUTPUT.write_text("precious")
    assert "out.jsonl exists; pass --overwrite" in run(code=1)
    run("--overwrite", stop_after=1)
    assert "out.jsonl exists" in run(code=1)
    assert OUTPUT.read_text() == "precious"
    whole = WORKING.read_bytes()
    run("--overwrite")
    assert (OUTPUT.read_bytes(), run.batches) == (uninterrupted, 0)

    WORKING.write_bytes(whole)  # as after a kill between the last two steps
    run()
    assert (OUTPUT.read_bytes(), WORKING.exists()) == (uninterrupted, False)
    assert "--output is the input" in run("--output", "in.jsonl", "--overwrite", code=1)


def test_working_files_that_are_not_ours_to_use_stay_as_they_are(run):
    for content, message in (
        ("mine\n", "is no working file"),
        ('{"nf4fuse_job": 2}\n', "version 2"),
    ):
        WORKING.write_text(content)
        assert message in run(code=1)
        assert WORKING.read_text() == content
    WORKING.unlink()
    with contextlib.closing(Journal(OUTPUT, overwrite=False)):
        assert "another job is writing" in run(code=1)


def test_a_working_file_of_version_1_opens(run):
    """It must do so in every later release. Its row is marked, to show that it is not run again."""
    from nf4fuse.hf.loading.fingerprint import fingerprint
    from nf4fuse.hf.loading.sources import Source

    write(["é", "b"])
    settings = {
        "the command": "score",
        "--dtype": "float32",
        "--no-quantize": False,
        "--chat": False,
    }
    header = {"nf4fuse_job": 1, "settings": settings, "tuning": {"--token-budget": None}, "seed": 7}
    entry = {"digest": "8c9140d5df9eeff0", "before": "e3b0c44298fc1c14"}
    entry["row"] = {"index": 0, "logprob": 1.5}
    WORKING.write_text(f"{json.dumps(header)}\n{json.dumps(entry)}\n")
    assert "warning" not in run(command="score")
    assert [row["logprob"] for row in rows()] == [1.5, 0]

    (folder := Path("model")).mkdir()
    for name in (
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
        "tokenizer.json",
        "README",
    ):
        (folder / name).write_text(name)
    assert fingerprint([Source("model", {})]) == "120e5c8a64bcf46d"


def test_a_file_is_read_no_further_than_its_window(run, monkeypatch):
    def endless(*_):
        for endless.count in range(1, 10**9):
            yield job.Record("a line", "a", {})

    monkeypatch.setattr(job.records, "read_records", endless)
    run(stop_after=3)
    assert endless.count == 8


def texts():
    return [json.loads(line)["text"] for line in OUTPUT.read_text().splitlines()]


def test_the_sampling_flags_are_the_arguments_of_generate(run, byte_model):
    pytest.importorskip("llguidance", reason="needs llguidance: install nf4fuse[schema]")
    options = {"min_p": 0.1, "repetition_penalty": 3, "presence_penalty": -2}
    options |= {"frequency_penalty": 1, "json_schema": '{"type": "string"}'}
    Path("schema.json").write_text(options["json_schema"], "utf-16")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    both = nf4fuse.load(byte_model), tiny.byte_tokenizer()
    made = nf4fuse.generate(*both, PROMPTS, max_new_tokens=4, temperature=1, seed=3, **options)
    run(*flags, stop_after=2)
    assert "--min-p from 0.1 to 0.2" in run(*flags, "--min-p=0.2", code=1)
    assert "--json-schema from" in run(*flags, "--json-schema={}", code=1)
    run(*flags, "--json-schema=schema.json")
    assert texts() == [each.text for each in made]
    assert "must be a JSON object or a file, got 'x'" in run("--json-schema=x", code=1)


def test_the_models_own_settings_are_named_or_applied(run, byte_model):
    folder = shutil.copytree(byte_model, "model")
    tiny.edit_json(Path(folder, "generation_config.json"), repetition_penalty=0.1)
    (line,) = [line for line in run(model=folder).splitlines() if "warning" in line]
    assert "repetition_penalty=0.1" in line and "--generation-config" in line
    plain = texts()
    assert "warning" not in run("--overwrite", "--generation-config", model=folder)
    applied = texts()
    assert "warning" not in run("--overwrite", "--repetition-penalty=0.1", model=folder)
    assert texts() == applied != plain


def test_messages_are_read_as_by_the_server(run):
    write(["a\nb"])
    run("--chat")
    expected = texts()
    parts = [{"type": "text", "text": text} for text in "ab"]
    write([json.dumps({"messages": [{"role": "user", "content": parts, "tool_calls": math.nan}]})])
    run("--chat", "--overwrite")
    assert texts() == expected


def test_the_output_is_json_whatever_numbers_the_input_has(run):
    write(['{"text": "a", "b": NaN, "c": [-Infinity, 1e999, "NaN"]}'])
    run()
    row = json.loads(OUTPUT.read_text(), parse_constant=pytest.fail)
    assert row["input"] == {"b": None, "c": [None, None, "NaN"]}


def test_a_disk_that_fills_in_the_final_sort(run, uninterrupted):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert re.search(r"cannot write out.jsonl: No space.*\.partial.*can resume", run(code=1))
    run()
    assert (run.batches, OUTPUT.read_bytes()) == (0, uninterrupted)


def test_a_guessed_format_is_announced_also_if_it_then_fails(run):
    Path("in").write_text("id,question\n1,a\n")
    assert "in is read as text" in run("--input", "in")
    Path("in").write_text("id,text\n1,a,b\n")
    (line,) = run("--input", "in", "--overwrite", code=1).splitlines()
    assert "has 3 cells" in line and "is read as CSV" in line
