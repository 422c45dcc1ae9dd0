"""Jobs in real processes, alone and as two ranks on loopback, killed with SIGKILL."""

import datetime
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nf4fuse.cli import job, main
from nf4fuse.jobs import link

OUTPUT, WORKING = Path("out.jsonl"), Path("out.jsonl.partial")
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
# Processes are forked from one that has done the slow imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["nf4fuse.cli", "transformers.models.llama.modeling_llama"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def command(arguments, env, log, blow):
    """The command, in a process that sends itself `blow` on taking a batch, once two are done."""
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    compute, done = job.compute, []

    def doomed(batches):
        for batch in batches:
            link.SILENCE = datetime.timedelta(seconds=4)
            if len(done) >= 2 and blow:
                os.kill(os.getpid(), blow)
            yield batch

    def counted(computation, reader, batches):
        for result in compute(computation, reader, doomed(batches)):
            done.append(result)
            yield result

    job.compute = counted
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
        env = ENV | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(len(ranks))}
        for rank, (arguments, blow) in enumerate(ranks):
            given = arguments, env | {"RANK": str(rank)}, f"{rank}.log", blow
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


@pytest.mark.slow
def test_a_job_killed_twice_resumes_under_torchrun(task, start):
    arguments, expected = task
    for kept in (6, 12):
        (process,) = start((arguments, signal.SIGKILL))
        assert (ending(process)[0], rows_kept()) == (-signal.SIGKILL, kept)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "nf4fuse"]
    options = {"capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([*torchrun, *arguments], env=os.environ | ENV, **options)
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.count("108 prompts and 12 resumed") == 1
    assert OUTPUT.read_bytes() == expected


@pytest.mark.parametrize(
    ("victim", "blow"),
    [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)],
    ids=["rank 1 dies", "rank 0 dies", "rank 1 falls silent"],
)
@pytest.mark.slow
def test_a_lost_rank_ends_the_job_and_one_process_resumes_it(task, start, victim, blow):
    arguments, expected = task
    ranks = start(*((arguments, blow if rank == victim else None) for rank in (0, 1)))
    code, last_line = ending(ranks[1 - victim])
    assert code == 1
    assert last_line.startswith(f"nf4fuse: error: rank {victim} has stopped or cannot be reached")
    assert 6 <= rows_kept() < 120
    assert main(arguments) == 0
    assert OUTPUT.read_bytes() == expected


@pytest.mark.slow
def test_ranks_with_different_settings_run_nothing(task, start):
    first, second = map(ending, start((task[0], None), ([*task[0], "--top-k", "2"], None)))
    assert first == (1, "nf4fuse: error: rank 1 differs from rank 0: --top-k from 0 to 2")
    assert second[0] == 1
    assert not list(Path().glob("out*"))
