"""Starts ranks on loopback, as torchrun would."""

import multiprocessing
import os
import socket
import subprocess
import sys
import traceback

import torch

ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
# Processes are forked from one that has done the slow imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["nf4fuse.hf.loading.quantizer", "transformers.models.llama", "peft"]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def environments(count):
    shared = ENV | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(count)}
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)]


def torchrun(*arguments):
    """Runs two ranks to their end."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments]
    return subprocess.run(
        command, env=os.environ | ENV, capture_output=True, text=True, timeout=300
    )


class Ranks:
    """Processes that stay, and all call what they are given."""

    def __init__(self, count):
        self._pipes, self._processes = [], []
        for env in environments(count):
            ours, theirs = CONTEXT.Pipe()
            self._pipes.append(ours)
            self._processes.append(CONTEXT.Process(target=_work, args=(env, theirs), daemon=True))
            self._processes[-1].start()
            theirs.close()

    def outcomes(self, function, *arguments, **options):
        """What each rank has returned or raised."""
        for pipe in self._pipes:
            pipe.send((function, arguments, options))
        assert all(pipe.poll(200) for pipe in self._pipes)
        return [pipe.recv() for pipe in self._pipes]

    def call(self, function, *arguments, **options):
        outcomes = self.outcomes(function, *arguments, **options)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _work(env, pipe):
    os.environ.update(env)
    torch.set_num_threads(1)
    while True:
        function, arguments, options = pipe.recv()
        try:
            pipe.send(function(*arguments, **options))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)
