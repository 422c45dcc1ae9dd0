"""The manual's examples, and its links.

A ```python block runs as it is. A ```sh or ```py block needs files, a server or a large model, so
a test with `@runs` provides those, runs the blocks under that heading, and checks the results.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import nf4fuse
from nf4fuse.cli import main
from ranks import CONTEXT, ENV, free_port, torchrun

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PATHS = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path: path.read_text() for path in PATHS}

OPTIONAL = "transformers", "bitsandbytes", "peft", "trl", "datasets", "lm_eval", "openai"
RUN_BY_CI = ("pip install ", "pytest ", ".ci/run")
# What the ```sh and ```py blocks get in place of what a test cannot have. A model's name becomes a
# folder in the working directory. Also, arc_easy is `local_arc_easy`, and port 5000 is a free one.
MINIATURES = {
    "MODEL": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
}
ONE_LOCAL_NODE = {
    "--nnodes 2": "--nnodes 1",
    "--nproc-per-node 8": "--nproc-per-node 2",
    "--master-addr HOST": "--master-addr 127.0.0.1",
}
PROMPTS = ["1, 2,", "a, b,", "Größer als"]


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def blocks_of(path):
    """Yields each fenced block's section, such as "jobs.md#input", its language and its text."""
    section = path.name
    pattern = r"^#+ ([^\n]*)|^ *```(\w*)\n(.*?)^ *```"
    for title, language, text in re.findall(pattern, PAGES[path], re.DOTALL | re.MULTILINE):
        if title:
            section = f"{path.name}#{anchor_of(title)}"
        else:
            yield section, language, text


def python_of(path):
    return [text for _, language, text in blocks_of(path) if language == "python"]


def commands_of(script):
    lines = map(str.strip, script.replace("\\\n", "").splitlines())
    return [line for line in lines if line and not line.startswith(("#", *RUN_BY_CI))]


BLOCKS = [block for path in PATHS if path != README for block in blocks_of(path)]
EXAMPLES = {
    f"{path.name}-{number}": example
    for path in PATHS
    if path != README
    for number, example in enumerate(python_of(path))
}
SYNOPSES = [
    line
    for _, language, text in BLOCKS
    for line in commands_of(text)
    if not language and line.startswith("nf4fuse ")
]
SECTIONS_RUN = set()


def runs(*sections):
    """Gives a slow test the ```sh and ```py blocks under those headings, as `blocks`."""
    SECTIONS_RUN.update(sections)
    blocks = [
        (language, text)
        for section, language, text in BLOCKS
        if section in sections and language in ("sh", "py")
    ]
    parametrize = pytest.mark.parametrize("blocks", [blocks], ids=[sections[0]])
    return lambda test: pytest.mark.slow(parametrize(test))


def skip_without(*modules):
    for module in modules:
        pytest.importorskip(module, reason=f"needs {module}: install nf4fuse[dev]")


def run_python(code, namespace):
    skip_without(*(name for name in OPTIONAL if re.search(rf"(from|import) {name}\b", code)))
    if "json_schema" in code:
        skip_without("llguidance")
    exec(code, namespace)


def run_as_written(examples, request):
    if any("SmolLM2" in example for example in examples):
        request.getfixturevalue("real_model")  # skips if it cannot be had
    namespace = {"__name__": "example"}
    with contextlib.chdir(request.getfixturevalue("tmp_path")):
        for example in examples:
            run_python(example, namespace)


class Terminal:
    """Runs blocks as a reader would. A server stays up until the test ends."""

    def __init__(self, capsys, exits):
        self.namespace = {"__name__": "example"}
        self._port = free_port()
        self._capsys = capsys
        self._exits = exits

    def run(self, blocks):
        """Gives the standard output of each command, and of each block of Python."""
        outputs = []
        for language, text in blocks:
            if language == "py":
                run_python(text, self.namespace)
                outputs.append(self._capsys.readouterr().out)
            else:
                outputs += map(self._run_command, commands_of(text))
        return outputs

    def ask(self, route, body=None):
        data = body and json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._port}{route}", data, timeout=120) as reply:
            return json.load(reply)

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0} | fields
        return self.ask("/v1/completions", body)["choices"][0]["text"]

    def _run_command(self, line):
        for written, local in (ONE_LOCAL_NODE | {":5000": f":{self._port}"}).items():
            line = line.replace(written, local)
        words = shlex.split(line.removesuffix("&"), comments=True)
        if is_server := "nf4fuse serve " in line:
            skip_without("fastapi", "uvicorn", "prometheus_client")
            words += ["--port", self._port]
        self._capsys.readouterr()
        match words:
            case ["nf4fuse", *arguments] if is_server:
                self._serve(arguments)
            case ["nf4fuse", *arguments]:
                assert main(arguments) == 0
            case ["torchrun", *arguments]:
                launcher = [sys.executable, "-m", "torch.distributed.run"]
                self._spawn([*launcher, "--master-port", free_port(), *arguments], is_server)
            case ["curl", *_]:
                if not shutil.which("curl"):
                    pytest.skip("needs curl")
                self._spawn([*words, "--fail"])
            case ["lm_eval", *_]:
                from lm_eval.__main__ import cli_evaluate

                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(sys, "argv", words)
                    cli_evaluate()
            case _:
                pytest.fail(f"Terminal does not know how to run {line!r}")
        return self._capsys.readouterr().out

    def _serve(self, arguments):
        """In a process, since the server handles signals, and so needs a main thread."""
        process = CONTEXT.Process(target=main, args=(arguments,), daemon=True)
        process.start()
        self._exits.callback(process.join)
        self._exits.callback(process.kill)
        self._wait_for_server(process.is_alive)

    def _spawn(self, command, is_server=False):
        process = subprocess.Popen(command, env=os.environ | ENV, stdout=subprocess.PIPE)
        self._exits.enter_context(process)
        self._exits.callback(process.terminate)  # torchrun passes that on to its ranks
        if is_server:
            self._wait_for_server(lambda: process.poll() is None)
        else:
            print(process.communicate(timeout=300)[0].decode(), end="")
            assert process.returncode == 0

    def _wait_for_server(self, is_alive):
        deadline = time.monotonic() + 300
        while True:
            with contextlib.suppress(OSError):
                return self.ask("/health")
            assert is_alive() and time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory):
    import tiny

    folders = {family: tmp_path_factory.mktemp(family) for family in set(MINIATURES.values())}
    for family, folder in folders.items():
        tiny.byte_tokenizer().save_pretrained(folder)
        sizes = {"vocab_size": tiny.BYTE_VOCABULARY, "max_position_embeddings": 8192}
        tiny.save_model(folder, family, **sizes)
    return folders


@pytest.fixture
def terminal(miniatures, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("NF4FUSE_API_KEY", raising=False)
    for name, family in MINIATURES.items():
        shutil.copytree(miniatures[family], name)
    with contextlib.ExitStack() as exits:
        yield Terminal(capsys, exits)


@pytest.fixture
def local_arc_easy(tmp_path, monkeypatch):
    """Makes lm-eval's only task a small one of that name, which needs no download."""
    skip_without("lm_eval")
    from lm_eval.tasks import TaskManager

    (folder := tmp_path / "tasks").mkdir()
    (folder / "sums.py").write_text(
        "import datasets\n"
        "def load(**_):\n"
        "    docs = [{'question': f'{n} + 1 =', 'gold': n % 2} for n in range(8)]\n"
        "    return {'test': datasets.Dataset.from_list(docs)}\n"
    )
    (folder / "arc_easy.yaml").write_text(
        "task: arc_easy\n"
        "custom_dataset: !function sums.load\n"
        "test_split: test\n"
        "output_type: multiple_choice\n"
        "doc_to_text: question\n"
        "doc_to_choice: [odd, even]\n"
        "doc_to_target: gold\n"
        "metric_list: [{metric: acc}]\n"
    )
    init = TaskManager.__init__

    def only_local(self, *arguments, **options):
        init(self, *arguments, **options | {"include_path": str(folder), "include_defaults": False})

    monkeypatch.setattr(TaskManager, "__init__", only_local)


def model_and_tokenizer(name="MODEL", **options):
    from transformers import AutoTokenizer

    return nf4fuse.load(name, **options), AutoTokenizer.from_pretrained(name)


def continuations(prompts, new_tokens, **options):
    made = nf4fuse.generate(*model_and_tokenizer(**options), prompts, max_new_tokens=new_tokens)
    return [each.text for each in made]


def column(path, key):
    return [json.loads(line)[key] for line in Path(path).read_bytes().splitlines()]


def assert_scores_are_right(path):
    expected = [sum(each.logprobs) for each in nf4fuse.score(*model_and_tokenizer(), PROMPTS)]
    assert column(path, "logprob") == pytest.approx(expected, rel=1e-3)


def test_the_readmes_examples_run_one_after_another(request):
    assert python_of(README)
    run_as_written(python_of(README), request)


def test_the_readmes_commands(real_model, capsys):
    """test_bench.py runs the benchmark, and .ci/installs does with no extras."""
    scripts = [text for _, language, text in blocks_of(README) if language == "sh"]
    generate, benchmark = commands_of("\n".join(scripts))
    assert main(shlex.split(generate)[1:]) == 0
    assert capsys.readouterr().out.startswith(" Paris")
    assert benchmark == "python bench/qkv.py"


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * ("SmolLM2" in EXAMPLES[n])) for n in EXAMPLES],
)
def test_the_example_runs(name, request):
    run_as_written([EXAMPLES[name]], request)


def test_no_example_is_left_out():
    assert {language for _, language, _ in BLOCKS} <= {"python", "py", "sh", "json", "text", ""}
    sections = {
        section
        for section, language, text in BLOCKS
        if language == "py" or (language == "sh" and commands_of(text))
    }
    assert sections == SECTIONS_RUN, "each of these needs a test with @runs"


@pytest.mark.parametrize("synopsis", SYNOPSES)
def test_a_synopsis_has_only_real_flags(synopsis, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([synopsis.split()[1], "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(re.findall(r"--[\w-]+", synopsis)) <= set(re.findall(r"--[\w-]+", usage))


@runs("jobs.md#scoring-and-continuing-files")
def test_the_file_jobs(blocks, terminal):
    Path("prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    Path("prompts.csv").write_text("\n".join(["prompt", *map('"{}"'.format, PROMPTS)]), "utf-8")
    streamed, *others = terminal.run(blocks)
    expected = continuations(PROMPTS, 64)
    assert (streamed, others) == (f"{expected[0]}\n{expected[1]}\n", ["", ""])
    assert column("completions.jsonl", "text") == expected
    assert_scores_are_right("scores.jsonl")


@runs("jobs.md#many-machines")
def test_a_job_on_replicas(blocks, terminal):
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": each}) for each in PROMPTS))
    terminal.run(blocks)
    assert_scores_are_right("scores.jsonl")


@runs("parallel.md#one-model-on-several-devices")
def test_the_commands_of_a_split_model(blocks, terminal):
    generated, _, throughput = terminal.run(blocks)
    (start,) = continuations(["1, 2,"], 8)  # rounding may change later tokens
    assert generated.startswith(start.rstrip("\ufffd"))
    assert terminal.complete("1, 2,") == start
    assert all(f"each of {count} " in throughput for count in (2, 4, 8))


@runs("parallel.md#in-python")
def test_the_example_of_a_split_model_runs_under_torchrun(blocks, real_model, tmp_path):
    ((_, example),) = blocks
    (script := tmp_path / "example.py").write_text(example)
    done = torchrun(script)
    assert (done.returncode, done.stdout.count("text=' 3, 4, 5")) == (0, 2), done.stderr


@runs("experts.md#lora-on-nf4-experts", "experts.md#how-it-runs")
def test_training_and_merging_a_lora_on_experts(blocks, terminal):
    _, merged = terminal.run(blocks)
    parameters = terminal.namespace["model"].named_parameters()
    factors = [values for name, values in parameters if ".experts." in name and "lora_B" in name]
    assert factors and all(values.any() for values in factors)  # they start at zero
    assert re.match("saved merged: .* in NF4; it needs nf4fuse", merged)
    assert continuations(["1, 2,"], 4, name="merged")[0]


@runs("serving.md#serving")
def test_the_server_answers_curl(blocks, terminal):
    _, megatron, chat = terminal.run(blocks)
    expected = map(str.__add__, PROMPTS, continuations(PROMPTS[:2], 8))
    assert json.loads(megatron)["text"] == list(expected)
    assert json.loads(chat)["choices"][0]["message"]["role"] == "assistant"


@runs("serving.md#several-adapters")
def test_serving_several_adapters(blocks, terminal):
    import tiny

    tiny.add_lora(nf4fuse.load("MODEL")).save_pretrained("sql-lora")
    tiny.add_lora(nf4fuse.load("MODEL"), ["v_proj", "up_proj"]).save_pretrained("poem-lora")
    terminal.run(blocks)
    adapters = {"MODEL": None, "sql": "sql-lora", "poems": "poem-lora"}
    assert [each["id"] for each in terminal.ask("/v1/models")["data"]] == list(adapters)
    texts = [terminal.complete("1, 2,", model=name) for name in adapters]
    assert texts == [continuations(["1, 2,"], 8, adapter=each)[0] for each in adapters.values()]
    assert len(set(texts)) == 3


@runs("evaluation.md#in-process", "evaluation.md#through-the-server")
def test_both_ways_to_evaluate_agree(blocks, terminal, local_arc_easy):
    skip_without("aiohttp", "tenacity")  # lm-eval's `api` extra
    results, _, _, table = terminal.run(blocks)
    in_process = re.search(r"'acc,none': (?:np.float64\()?([\d.]+)", results)[1]
    served = re.search(r"\|arc_easy *\|.*\| *5\|acc *\|.*?\| *([\d.]+)\|", table)[1]
    assert float(served) == float(in_process)


@runs("gpu.md#checking-and-timing-them-on-your-card")
def test_checking_and_timing(blocks, terminal):
    checked, timed = terminal.run(blocks)
    assert re.search("logits against stock's.* ok", checked) and "FAILED" not in checked
    assert timed.count("tokens/sec per block") == 4


def test_the_response_template_finds_reasoning_and_calls():
    skip_without("transformers")
    from nf4fuse.chat.responses import ResponseTemplate

    (text,) = (text for section, _, text in BLOCKS if section == "chat.md#response-templates")
    parser = ResponseTemplate("the example", json.loads(text)).parser(reads_calls=True)
    call = '{"name": "clock", "arguments": {}}'
    parser.feed(f"<think>Hm.</think>So.<tool_call>{call}</tool_call><|im_end|>")
    answer = parser.finalize()[0]
    assert answer == {"reasoning_content": "Hm.", "content": "So.", "tool_calls": call}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page.resolve()
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in map(anchor_of, titles)
