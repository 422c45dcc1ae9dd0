"""What each release stored and offered still works. stored/COMMIT was made by that one."""

import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse.cli import main
from nf4fuse.engine.params import OPTIONS, Params

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
COMMANDS = [
    (release, shlex.split(line)[1:])
    for release in RELEASES
    for line in (release / "commands.txt").read_text().splitlines()
    if not line.startswith("#")
]


def default_of(function, parameter):
    """A sampling option that is left at None has the sampler's own default."""
    is_option = function == "generate" and parameter.name in OPTIONS and parameter.default is None
    return getattr(Params(), parameter.name) if is_option else parameter.default


def rows(path, first=0):
    """A working file ends in half a line."""
    return [json.loads(line) for line in Path(path).read_text().split("\n")[first:-1]]


def expected_rows(release, words):
    """A seed now draws other tokens, so a sampled job's later rows are those of a new job."""
    expected = rows(words[-1].replace(".", ".expected."))
    if "--temperature" not in words:
        return expected
    assert main([*words[:-1], "new.jsonl", "--device", "cpu"]) == 0
    finished = {entry["row"]["index"] for entry in rows(release / f"{words[-1]}.partial", 1)}
    return [
        old if old["index"] in finished else new
        for old, new in zip(expected, rows("new.jsonl"), strict=True)
    ]


@pytest.mark.parametrize(
    ("release", "words"),
    COMMANDS,
    ids=[f"{release.name}-{words[-1]}" for release, words in COMMANDS],
)
def test_a_job_resumes_to_the_expected_rows(release, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    assert main([*words, "--device", "cpu"]) == 0
    closing = capsys.readouterr().err
    assert re.search("20 prompts and 20 resumed.*runner: engine", closing)
    assert "warning" not in closing
    found, expected = rows(words[-1]), expected_rows(release, words)
    for row in expected:  # other CPUs may round torch's own steps otherwise
        row |= {
            key: pytest.approx(row[key], abs=1e-3) for key in ("logprob", "logprobs") if key in row
        }
    assert found == expected


@pytest.mark.parametrize(("release", "words"), COMMANDS[:1], ids=["generate"])
def test_a_flag_that_the_release_lacked_is_noticed(release, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    assert main([*words, "--device", "cpu", "--max-cache-bytes", "1000000"]) == 0
    assert "--max-cache-bytes from None to 1000000" in capsys.readouterr().err
    assert rows(words[-1]) == expected_rows(release, words)


@every_release
@pytest.mark.skipif(tiny.VERSION < (5, 27), reason="it has objects of transformers 5.27")
@torch.no_grad()
def test_pickles_and_a_state_dict(release):
    stored = torch.load(release / "objects.pt", weights_only=False)
    layer, x, model = stored["layer"], stored["x"], stored["model"]
    fresh = nf4fuse.FusedAttention(torch.nn.Linear(64, 192), torch.nn.Linear(64, 64), num_heads=4)
    fresh.load_state_dict(stored["state"])
    for each in (layer, fresh):
        torch.testing.assert_close(each(x), stored["y"])
    torch.testing.assert_close(layer(x[:, 3:], cache=stored["cache"]), stored["y"][:, 3:])
    torch.testing.assert_close(nf4fuse.linear(x, stored["weight"]), stored["product"])
    torch.testing.assert_close(model(stored["ids"]).logits, stored["logits"])

    score, completion, packed, report = stored["returned"]
    with tiny.counting() as calls:
        (again,) = nf4fuse.score(model, None, [score.tokens])
        (made,) = nf4fuse.generate(model, None, [score.tokens], max_new_tokens=2)
    assert set(calls) == {"step"}
    assert (type(score), again.logprobs) == (type(again), pytest.approx(score.logprobs, abs=1e-4))
    assert (type(completion), len(packed), report) == (type(made), 1, nf4fuse.patch(model))


@every_release
def test_every_name_argument_and_flag_is_still_there(release, capsys):
    for name, old in json.loads((release / "interface.json").read_text()).items():
        if name.startswith("nf4fuse "):
            with pytest.raises(SystemExit):
                main([name.split()[1], "--help"])
            assert set(old) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), name
            continue
        found = nf4fuse
        for part in name.split("."):
            found = getattr(found, part)
        parameters = inspect.signature(found).parameters.values() if old else ()
        new = {
            f"{'*' if p.kind >= p.KEYWORD_ONLY else place}{p.name}={default_of(name, p)!r}"
            for place, p in enumerate(parameters)
        }
        assert {re.sub(r"^(\d|\*) ", r"\1", each) for each in old} <= new, name


@pytest.mark.parametrize("flag", ["--min-p=0.5", "--presence-penalty=1", "--generation-config"])
def test_a_new_sampling_flag_stops_an_old_job_by_name(flag, tmp_path, monkeypatch, capsys):
    release, words = COMMANDS[0]
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    assert main([*words, "--device", "cpu", flag]) == 1
    assert f"{flag.split('=')[0]} from" in capsys.readouterr().err
