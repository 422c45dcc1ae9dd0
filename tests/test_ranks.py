"""Commands in real processes on loopback: as replicas or as one split model, and killed."""

import datetime
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch

import tiny
from nf4fuse.backends.step import DirectStep
from nf4fuse.cli import job, main
from nf4fuse.cli import ranks as cli_ranks
from nf4fuse.distributed import world
from ranks import CONTEXT, environments, torchrun

pytestmark = pytest.mark.slow

OUTPUT, WORKING = Path("out.jsonl"), Path("out.jsonl.partial")
SPLIT = ["--tensor-parallel", "2"]


def command(arguments, env, log, blow):
    """The command, in a process that sends itself `blow` on taking a batch, once two are done.

    A rank that only holds a share takes no batches, and does so at its 20th step.
    """
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.set_num_threads(1)
    os.dup2(os.open("stdin", os.O_RDWR | os.O_CREAT), 0)
    compute, run, done, steps = job.compute, DirectStep.run, [], []
    sys.stdin, cli_ranks._GRACE_SECONDS = os.fdopen(0), 1

    if "SILENCE" in env:
        world.SILENCE = datetime.timedelta(seconds=8)

    def step(self, inputs):
        steps.append(None)
        if len(steps) == 20 and blow and "--tensor-parallel" in arguments and int(env["RANK"]) % 2:
            os.kill(os.getpid(), blow)
        return run(self, inputs)

    def doomed(batches):
        for batch in batches:
            if len(done) >= 2 and blow:
                os.kill(os.getpid(), blow)
            yield batch

    def counted(computation, reader, batches):
        for result in compute(computation, reader, doomed(batches)):
            done.append(result)
            yield result

    job.compute, DirectStep.run = counted, step
    sys.exit(main(arguments))


@pytest.fixture
def task(byte_model, tmp_path, monkeypatch):
    """The arguments of a job, and its output when nothing interrupts it."""
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("".join(f"{'ab ' * (i % 9)}{i}\n" for i in range(120)))
    arguments = ["generate", str(byte_model), "--input", "in.txt", "--micro-batch-size", "3"]
    arguments += ["--max-new-tokens", "4", "--temperature", "1", "--seed", "5", "--device", "cpu"]
    assert main([*arguments, "--output", "expected.jsonl"]) == 0
    return [*arguments, "--output", str(OUTPUT)], Path("expected.jsonl").read_bytes()


@pytest.fixture
def start():
    """Starts a rank for each pair of arguments and a signal."""
    processes = []

    def start(*ranks):
        for rank, env in enumerate(environments(len(ranks))):
            env |= {"SILENCE": "short"} if signal.SIGSTOP in (blow for _, blow in ranks) else {}
            given = ranks[rank][0], env, f"{rank}.log", ranks[rank][1]
            processes.append(CONTEXT.Process(target=command, args=given, name=f"{rank}.log"))
            processes[-1].start()
        return processes[-len(ranks) :]

    yield start
    for process in processes:
        process.kill()
        process.join()


def ending(process):
    process.join(200)
    return process.exitcode, Path(process.name).read_text().strip().rpartition("\n")[2]


def rows_kept():
    assert not OUTPUT.exists()
    return len(WORKING.read_bytes().splitlines()) - 1


def test_a_job_killed_twice_resumes_under_torchrun(task, start):
    arguments, expected = task
    for kept in (6, 12):
        (process,) = start((arguments, signal.SIGKILL))
        assert (ending(process)[0], rows_kept()) == (-signal.SIGKILL, kept)

    done = torchrun("-m", "nf4fuse", *arguments)
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.count("108 prompts and 12 resumed") == 1
    assert OUTPUT.read_bytes() == expected


@pytest.mark.parametrize(
    ("victim", "blow", "flags"),
    [
        pytest.param(1, signal.SIGKILL, SPLIT, id="a share dies"),
        pytest.param(0, signal.SIGKILL, SPLIT, id="the first share dies"),
        pytest.param(1, signal.SIGKILL, [], id="a replica dies"),
        pytest.param(0, signal.SIGKILL, [], id="the first replica dies"),
        pytest.param(1, signal.SIGSTOP, [], id="a replica falls silent"),
    ],
)
def test_a_lost_rank_ends_the_job_and_one_process_resumes_it(task, start, victim, blow, flags):
    arguments, expected = task
    ranks = start(*(([*arguments, *flags], blow if rank == victim else None) for rank in (0, 1)))
    code, last_line = ending(ranks[1 - victim])
    assert code == 1
    assert last_line.startswith(f"nf4fuse: error: rank {victim} has stopped or cannot be reached")
    assert 6 <= rows_kept() < 120
    assert main(arguments) == 0
    assert OUTPUT.read_bytes() == expected


def test_ranks_with_different_settings_run_nothing(task, start):
    first, second = map(ending, start((task[0], None), ([*task[0], "--top-k", "2"], None)))
    assert first == (1, "nf4fuse: error: rank 1 differs from rank 0: --top-k from 0 to 2")
    assert second[0] == 1
    assert not list(Path().glob("out*"))


def test_more_ranks_form_replicas_of_the_split_model(task, start):
    arguments, expected = task
    endings = list(map(ending, start(*[([*arguments, *SPLIT], None)] * 4)))
    assert [code for code, _ in endings] == [0] * 4
    assert "runner: engine, split over 2 ranks" in endings[0][1]
    assert OUTPUT.read_bytes() == expected


@pytest.mark.parametrize("flags", [[], SPLIT])
def test_a_rank_is_missed_while_standard_input_is_idle(task, start, flags):
    os.mkfifo("stdin")
    first, second = start(*[(["score", task[0][1], "--input", "-", *flags], None)] * 2)
    with Path("stdin").open("w") as pipe:  # more than it holds, so rank 0 has begun to read
        pipe.write("\n" * 2**17)
    second.kill()
    code, last_line = ending(first)
    assert (code, last_line[:34]) == (1, "nf4fuse: error: rank 1 has stopped")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([SPLIT, []], "rank 1 differs from rank 0: --tensor-parallel from 2 to 1"),
        ([SPLIT, [*SPLIT, "--top-k", "2"]], "rank 1 differs from rank 0: --top-k from None to 2"),
        ([SPLIT] * 3, "--tensor-parallel must divide the count of ranks, which is 3, got 2"),
        ([["--tensor-parallel", "3"]] * 3, "cannot be split over 3 ranks: model.layers.0.self_"),
    ],
)
def test_every_rank_names_why_there_is_no_split(task, start, flags, message):
    for code, last_line in map(ending, start(*(([*task[0], *own], None) for own in flags))):
        assert code == 1 and message in last_line
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("command", ["generate --prompt a", "score --input -", "serve"])
def test_a_split_needs_torchrun(command, capsys):
    if command == "serve":
        pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    assert main([*command.split()[:1], "model", *command.split()[1:], *SPLIT]) == 1
    assert "which is 1, got 2; start the program with torchrun" in capsys.readouterr().err


@pytest.mark.parametrize("end", ["SIGTERM", "a lost rank"])
def test_a_split_server_answers_as_a_whole_one(byte_model, tmp_path, monkeypatch, start, end):
    from nf4fuse import generate, load
    from serving import TOKENIZER, Client, good, until

    monkeypatch.chdir(tmp_path)
    tiny.add_lora(tiny.stock(byte_model)).save_pretrained("lora")
    arguments = ["serve", str(byte_model), "--port", "0", "--device", "cpu", "--adapter", "a=lora"]
    first, second = start(*[([*arguments, *SPLIT], None)] * 2)
    log = Path(first.name)
    until(lambda: log.exists() and "serving" in log.read_text())
    with Client(
        base_url=re.search("http://[0-9.:]+", log.read_text())[0], trust_env=False
    ) as client:
        for name, adapter in ((None, None), ("a", "lora")):
            whole = load(byte_model, adapter=adapter, device_map="cpu")
            body = {"model": name, "prompt": ["abc", "de"], "max_tokens": 6, "temperature": 0}
            choices = good(client.post("/v1/completions", json=body))["choices"]
            expected = generate(whole, TOKENIZER, body["prompt"], max_new_tokens=6)
            assert [each["text"] for each in choices] == [each.text for each in expected]
    assert "serving" not in Path(second.name).read_text()
    if end == "SIGTERM":
        second.terminate()
        first.terminate()
        assert ending(first)[0] == ending(second)[0] == 0
    else:
        second.kill()
        code, last_line = ending(first)
        assert (code, last_line[:34]) == (1, "nf4fuse: error: rank 1 has stopped")
