"""Runs functions in other processes, where Triton compiles and does not interpret.

A test marked `compiles(function=f)` gets the fixture `outcome`: a future of f, called
with those of the test's parameters that it names. The calls start with the session and their tests
run last, so that compiling overlaps all else.
"""

import inspect
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("compiles") is not None)


def _submit(pool, item):
    function = item.get_closest_marker("compiles").kwargs["function"]
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    names = inspect.signature(function).parameters.keys() & parameters.keys()
    return pool.submit(function, **{name: parameters[name] for name in names})


def _prepare_process():
    os.environ.pop("TRITON_INTERPRET", None)
    os.nice(10)  # the tests' own OpenMP threads stall badly when one must wait for a core
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _pool_and_futures(request):
    workers = 2 if os.environ.get("NF4FUSE_SLOW") else 1  # or those compiles outlast all else
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _prepare_process)
    # A worker of pytest-xdist does not know which tests it will get.
    items = [] if hasattr(request.config, "workerinput") else request.session.items
    if not os.environ.get("NF4FUSE_SLOW"):  # one that runs all the same is submitted then
        items = [item for item in items if not item.get_closest_marker("slow")]
    yield pool, {item: _submit(pool, item) for item in items if item.get_closest_marker("compiles")}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def outcome(request, _pool_and_futures):
    pool, futures = _pool_and_futures
    return futures.get(request.node) or _submit(pool, request.node)
