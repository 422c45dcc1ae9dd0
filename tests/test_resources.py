"""Memory and cores are those that the process may use. These cgroups are copies of the files."""

import resource

import pytest
import torch

import tiny
from nf4fuse import load, resources
from nf4fuse.cli import main
from nf4fuse.engine.paged.plan import StepSize
from solo import row, scheduler_of

MB, CPU = 2**20, torch.device("cpu")
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Takes a version, and files by their paths below the mount. The process is in /pod/own."""

    def make(version, files, root="/"):
        mount = tmp_path / "fs"
        for name, text in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{text}\n")
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct,memory"
        (tmp_path / "mountinfo").write_text(
            f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:9 {root} {mount} rw shared:4 - {kind}\n"
        )
        own = "0::/pod/own" if version == 2 else "4:memory:/pod/own\n2:cpu,cpuacct:/pod/own\n0::/"
        (tmp_path / "cgroup").write_text(f"{own}\n")
        monkeypatch.setattr(resources, "PROCESS", tmp_path)

    return make


def v2(folder, limit, used, cached=0, mapped=0, name="max"):
    stat = f"anon 5\nactive_file {cached * MB}\ninactive_file 0\nfile_mapped {mapped * MB}"
    files = {f"memory.{name}": (limit and limit * MB) or "max", "memory.current": used * MB}
    return {folder + key: value for key, value in (files | {"memory.stat": stat}).items()}


def v1(folder, limit, used, cached=0, mapped=0):
    stat = (
        f"total_active_file 0\ntotal_inactive_file {cached * MB}\ntotal_mapped_file {mapped * MB}"
    )
    files = {"memory.limit_in_bytes": limit * MB or V1_UNLIMITED, "memory.stat": stat}
    files["memory.usage_in_bytes"] = used * MB
    return {folder + key: value for key, value in files.items()}


@pytest.mark.parametrize(("version", "files"), [(1, v1), (2, v2)])
def test_memory_follows_the_tightest_cgroup(cgroup, version, files):
    cgroup(version, files("pod/own/", 200, 150, cached=60, mapped=20) | files("pod/", 0, 150))
    assert resources.free_memory(CPU) == 90 * MB
    cgroup(version, files("pod/", 180, 170))
    assert resources.free_memory(CPU) == 10 * MB
    cgroup(version, files("", 100, 30), root="/pod/own")  # as in a container
    assert resources.free_memory(CPU) == 70 * MB
    cgroup(version, files("", 0, 30), root="/pod/own")
    assert resources.free_memory(CPU) > 200 * MB


def test_the_limit_at_which_a_cgroup_is_throttled_counts(cgroup):
    cgroup(2, v2("pod/own/", 0, 10) | v2("pod/own/", 50, 10, name="high"))
    assert resources.free_memory(CPU) == 40 * MB


@pytest.mark.parametrize(
    ("kind", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]
)
def test_memory_follows_the_processes_own_limits(monkeypatch, kind, field):
    limit = getattr(pytest.importorskip("psutil").Process().memory_info(), field) + 100 * MB
    limits = lambda asked: (limit if asked == kind else resource.RLIM_INFINITY, -1)  # noqa: E731
    monkeypatch.setattr(resource, "getrlimit", limits)
    assert resources.free_memory(CPU) == pytest.approx(100 * MB, abs=20 * MB)


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (2, {"pod/own/cpu.max": "400000 100000"}, 4),
        (2, {"pod/own/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 2),
        (2, {"pod/own/cpu.max": "max 100000"}, 64),
        (1, {"pod/own/cpu.cfs_quota_us": 50000, "pod/own/cpu.cfs_period_us": 100000}, 1),
        (1, {"pod/own/cpu.cfs_quota_us": -1, "pod/own/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cores_follow_the_quota(cgroup, monkeypatch, version, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    cgroup(version, files)
    assert resources.usable_cores() == cores


@pytest.mark.parametrize(("chosen", "expected"), [("", 1), ("3", 3)])
def test_a_command_keeps_to_the_quota(cgroup, threads, monkeypatch, capsys, chosen, expected):
    cgroup(2, {"pod/own/cpu.max": "100000 100000"})
    threads(3)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    assert main(["check", "--device", "cpu", "--dtype", "float32"]) == 0
    assert f"({expected} threads)" in capsys.readouterr().out


def test_a_servers_cache_and_limits_follow_its_cgroup(byte_model, cgroup, monkeypatch):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    cgroup(2, v2("pod/own/", 2048, 1024))
    services = []

    def stop(_server, service, _socket):
        services.append(service)
        raise KeyboardInterrupt

    monkeypatch.setattr("nf4fuse.server.running.Server.__init__", stop)
    flags = ["--port", "0", "--device", "cpu", "--max-length", "65536", "--max-reply-tokens", "9"]
    assert main(["serve", str(byte_model), *flags]) == 130
    ((pool, settings),) = [(each.runner.cache.pool, each.settings) for each in services]
    assert pool.count * pool.layout.page_bytes == 512 * MB
    assert (settings.max_text_bytes, settings.max_reply_tokens) == (2**19, 9)


@pytest.mark.parametrize("serves", [True, False])
def test_the_cache_gets_what_the_largest_step_leaves(byte_model, monkeypatch, serves):
    model = load(byte_model, device_map="cpu")
    monkeypatch.setattr(resources, "free_memory", lambda *_: 8 * MB)
    monkeypatch.setattr("nf4fuse.engine.paged.step_memory.StepMemory.estimate", lambda *_: 7 * MB)
    scheduler = scheduler_of(model, 1024)
    if serves:
        scheduler.runner.reserve(None)
    else:
        list(scheduler.run([row([5 + number] * 500, 1) for number in range(20)]))
    assert scheduler.runner.cache.pool.count * scheduler.runner.cache.pool.layout.page_bytes == MB


def scratch_and_estimate(name):
    """The bytes that a GPU's largest step has recorded, and those that the cache leaves it."""
    import emulator
    from nf4fuse import patch
    from nf4fuse.hf.weights.synthetic import random_causal_lm

    config = tiny.config(name, hidden_size=256, intermediate_size=896, vocab_size=4096)
    patch(model := random_causal_lm(config, 1, torch.float16, CPU))
    emulator.install(80, execute=False)
    with tiny.on_backend("triton"), torch.no_grad(), tiny.mock.patch("torch.addmm"):
        engine = scheduler_of(model, 128).runner
        engine.step_size = size = StepSize(16, 496, 496 * 4096)
        engine.reserve(None)
        engine.warm_ups()[0]()
    buffers = engine.compiled.step().workspace.buffers
    return sum(each.nbytes for each in buffers), engine.compiled.step_memory.estimate(size)


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.compiles(function=scratch_and_estimate)
def test_the_estimate_of_a_step_covers_its_scratch_memory(outcome, name):
    scratch, estimate = outcome.result()
    assert scratch <= estimate <= 2 * scratch


def test_a_mixture_that_fits_only_in_nf4_is_refused_before_it_loads(
    tmp_path, cgroup, monkeypatch, capsys
):
    folder = tiny.save_model(tmp_path / "model", "mixtral", intermediate_size=1024)
    tiny.byte_tokenizer().save_pretrained(folder)
    cgroup(2, v2("pod/own/", 105, 100))
    assert load(folder, quantize_experts=True, device_map="cpu")
    monkeypatch.setattr("nf4fuse.hf.loading.quantizer._Quantize.convert", None)
    capsys.readouterr()
    assert main(["generate", str(folder), "--prompt", "a", "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs 7.95MB of memory, and this process has 5.24MB free on cpu" in line
    assert line.endswith("(--quantize-experts) it needs 1.19MB")


def test_floats_that_cannot_be_copied_are_refused(byte_model, cgroup):
    cgroup(2, v2("pod/own/", 100, 100))
    with pytest.raises(MemoryError, match="of memory, and this process has"):
        load(byte_model, quantize=False, device_map="cpu")
