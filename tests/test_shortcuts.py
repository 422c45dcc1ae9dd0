"""Shared prefixes, drafts and the screened head spare work, and change no token and no number."""

import contextlib
import itertools
import operator
import random
from unittest import mock

import pytest
import torch

import tiny
from drafting import near, reading, ticking
from nf4fuse import FallbackWarning, generate, load, patch, score
from nf4fuse.backends import cpu
from nf4fuse.backends.sampler import UNDECIDED
from nf4fuse.engine.beams import Search
from nf4fuse.engine.drafts import Budget, Drafter
from nf4fuse.engine.params import Params
from nf4fuse.engine.rows import Request
from solo import row, scheduler_of

# isort: split
from nf4fuse.engine.paged import engine as paged  # after tiny, which skips without transformers
from nf4fuse.engine.paged import guesser, screen

MIXES = list(itertools.product([False, True], repeat=3))
STEM = random.Random(0).choices(range(3, 96), k=400)


@contextlib.contextmanager
def screening(is_on=True):
    """From the first step on. Collects the screen's answers."""
    answers, sample = [], cpu.Screen.sample

    def counted(*arguments):
        answers.extend((found := sample(*arguments)).tolist())
        return found

    with (
        mock.patch.multiple(screen, _STEPS_TO_REPAY=0 if is_on else 10**9, _FIRST_STEPS=0),
        mock.patch.object(cpu.Screen, "sample", counted),
    ):
        yield answers


@contextlib.contextmanager
def guessing(texts, seed=0):
    """A random model repeats nothing. So drafts come from the right answers, with some mistakes."""
    rng = random.Random(seed)

    def guesses(self):
        known = next((t for t in texts if t[: len(self)] == self._ids), [])[len(self) :]
        for token in itertools.chain(known, itertools.repeat(5)):
            yield (token if rng.random() < 0.8 else rng.randrange(96)), 1.0

    with mock.patch.object(Drafter, "guesses", guesses):
        yield


def crowd(model):
    """Gives each row of the head a twin that int8 cannot tell from it."""
    weight = model.get_output_embeddings().weight.data
    weight[48:] = weight[:48] + torch.randn_like(weight[:48]) * weight.std() / 200
    return model


def random_group(seed, kinds):
    """Prompts are cut from one stem, so that they share any number of tokens."""
    rng = random.Random(seed)
    prompt = STEM[: rng.choice([1, 9, 100, 127, 128, 129, 140, 250, 256, 257])]
    prompt = prompt + rng.choices([3, 4], k=rng.choice([0, 0, 1, 5]))
    kind, ends = rng.choice(kinds), rng.choice([[], [7, 55]])
    new = 0 if kind == "scored" else rng.choice([1, 2, 12, 30])
    if kind == "beams":
        search = Search(2, 1.0)
        return [row(prompt[:126], new, ends, search=search) for _ in range(2)]
    if kind == "greedy":
        return [row(prompt, new, ends)]
    if kind == "screened":
        sampling = Params(
            0.5, rng.choice([0, 5]), min_p=0.01, repetition_penalty=rng.choice([1, 2])
        )
        return [row(prompt, new, ends, sampling)]
    sampling = Params(1.0, 0, 0.9) if kind == "sampled" else Params()
    options = {"logprobs": rng.randint(0, 2), "scores_prompt": kind != "sampled"}
    return [row(prompt, new, ends, sampling, **options)]


def outcome(group):
    first = group[0]
    assert not first.error
    if first.search:
        return first.search.best
    return first.tokens, first.finish_reason, first.prompt_logprobs, first.logprobs


def check_kept_pages(engine):
    """Each belongs to exactly one node of the tree, and no row holds any."""
    blocks = engine.cache.blocks
    nodes = list(blocks._prefixes._roots.values()) if blocks.shares_prefixes else []
    for node in nodes:
        assert [child.ids for child in node.children] == sorted(c.ids for c in node.children)
        nodes += node.children
    pages = [page for node in nodes for page in node.pages if page >= 0]
    states = {page for node in nodes for state, _ in node.states.values() for page in state.pages}
    assert len(set(pages)) == len(pages) and states.isdisjoint(pages)
    # A state outlives the keys before it, until the pool needs its pages.
    others = engine.cache.pool._unused.keys() ^ {*pages, *states}
    assert others <= engine.cache.pool._unused.keys()
    assert not others or engine.cache.layout.state_tables
    assert engine.cache.pool.free == engine.cache.pool.count
    if engine._guesser and engine._guesser._cache.is_allocated:
        assert engine._guesser._cache.pool.free == engine._guesser._cache.pool.count


def serve(model, seed, pages=None, **limits):
    """Requests arrive at random steps. The first are of the kinds whose steps are screened."""
    rng, layout = random.Random(seed), scheduler_of(model).runner.cache.layout
    size = pages and (2 * layout.need(256) + pages) * layout.page_bytes
    scheduler, groups = scheduler_of(model, 512, max_cache_bytes=size, **limits), []
    scheduler.runner.reserve(None)
    for kinds in (
        ["greedy", "screened"],
        ["greedy", "sampled", "scored", "scored", "echoed", "beams"],
    ):
        for _ in range(5):
            own = [random_group(rng.random(), kinds) for _ in range(rng.randint(1, 2))]
            scheduler.submit(Request(own))
            groups += own
            for _ in range(rng.choice([0, 1, 4])):
                scheduler.step()
        while not scheduler.is_idle:
            scheduler.step()
    check_kept_pages(scheduler.runner)
    return groups


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "phi", "bloom", "qwen3_5_text"])
def test_any_mix_gives_the_same_tokens_and_logprobs(stock_and_patched, monkeypatch, name, seed):
    dtype = torch.bfloat16 if (seed + len(name)) % 2 == 0 else torch.float32
    model = crowd(stock_and_patched(name, dtype=dtype)[1])
    with screening(False):
        plain = serve(model, seed, draft_tokens=0, shares_prefixes=False)
    texts = [group[0].prompt + group[0].tokens for group in plain]
    for number, (shares, drafts, screens) in enumerate(MIXES):
        is_tight = (number.bit_count() + seed) % 2
        monkeypatch.setattr(paged, "CPU_STEP", paged.StepSize(4, [256, 50][is_tight], 70 * 96))
        limits = {"shares_prefixes": shares, "draft_tokens": None if drafts else 0}
        with screening(screens) as answers, guessing(texts, seed):
            groups = serve(model, seed, is_tight or None, **limits)
        assert list(map(outcome, groups)) == list(map(outcome, plain))
        assert any(group[0].cached_tokens for group in groups) == shares
        assert (max(answers, default=-1) >= 0) == screens


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "bloom", "qwen3_5_text"])
def test_a_draft_model_changes_no_token_or_logprob(stock_and_patched, monkeypatch, name, seed):
    dtype = torch.bfloat16 if (seed + len(name)) % 2 == 0 else torch.float32
    model = crowd(stock_and_patched(name, dtype=dtype)[1])
    with screening(False), reading() as plain_steps:
        plain = serve(model, seed, draft_tokens=0)
    for number, (shares, screens) in enumerate(itertools.product([False, True], repeat=2)):
        is_tight = (number.bit_count() + seed) % 2
        monkeypatch.setattr(paged, "CPU_STEP", paged.StepSize(4, [256, 50][is_tight], 70 * 96))
        limits = {"shares_prefixes": shares, "draft": near(model, 0.2)}
        with screening(screens), ticking(0.01), reading(guesser) as guesses:
            groups = serve(model, seed, is_tight or None, **limits)
        assert list(map(outcome, groups)) == list(map(outcome, plain))
        assert len(guesses) > len(plain_steps) / 10


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "bloom", "qwen3_5_text"])
def test_a_draft_models_cache_forgets_its_wrong_guesses(stock_and_patched, name):
    """So each guess is the token that it would give alone, after all that came before."""
    model = stock_and_patched(name)[1]
    draft, guess, made = near(model, 0.5), guesser.Guesser._guess, []

    def noted(self, chains, *arguments):
        found = guess(self, chains, *arguments)
        for (own, drafted, *_), (token, _) in zip((c.opening for c in chains), found, strict=True):
            made.append((own.prompt + own.tokens + drafted, token))
        return found

    with ticking(0.001), mock.patch.object(guesser.Guesser, "_guess", noted):
        options = {"max_new_tokens": 20, "max_length": 256}
        texts = generate(model, None, [STEM[:120], STEM[5:9]], draft_model=draft, **options)
    contexts, tokens = zip(*made, strict=True)
    alone = generate(draft, None, contexts, max_new_tokens=1, max_length=256)
    assert [each.tokens[0] for each in alone] == list(tokens)
    assert set(tokens) - {token for text in texts for token in text.tokens}


def test_choices_behind_one_context_read_it_once(stock_and_patched):
    _, model = stock_and_patched("llama")
    prompts = [STEM[:300] + [q] * 20 + [c] * 3 for q in range(4) for c in range(4, 8)]
    with reading() as counts:
        scores = score(model, None, prompts)
    assert scores == [score(model, None, [prompt])[0] for prompt in prompts]
    assert sum(counts) < 1.05 * (300 + 4 * 20 + 16 * 3)  # the last shared tokens are read again


def finished(scheduler, prompt, new=1, **options):
    for _ in scheduler.run([own := row(prompt, new, **options)]):
        pass
    return own


def server(model, pages=None):
    size = pages and pages * scheduler_of(model).runner.cache.layout.page_bytes
    (scheduler := scheduler_of(model, 512, max_cache_bytes=size)).runner.reserve(None)
    return scheduler


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_a_later_turn_reads_only_what_is_new(stock_and_patched, name):
    scheduler = server(stock_and_patched(name)[1])
    first = finished(scheduler, STEM[:250], 10)
    with reading() as counts:
        second = finished(scheduler, [*first.prompt, *first.tokens, 3, 4])
    assert (first.cached_tokens, second.cached_tokens, counts) == (0, 259, [3])


def test_unused_pages_go_oldest_first(stock_and_patched):
    scheduler = server(stock_and_patched("llama")[1], pages=4)
    a, b, c = ([token] * 128 + [9] for token in (3, 4, 5))
    cached = [finished(scheduler, prompt).cached_tokens for prompt in (a, b, a, c, a, b)]
    assert cached == [0, 0, 128, 0, 128, 0]


def test_a_page_that_lost_its_sliding_layers_hides_no_shorter_prefix(stock_and_patched):
    _, model = stock_and_patched("gemma2")
    scheduler = server(model, pages=16)
    finished(scheduler, STEM)
    for token in range(5):  # they take the oldest page, which was behind its window
        finished(scheduler, [token, 1, 2])
    rows = [finished(scheduler, STEM[:length], 3) for length in (100, 100, 120, 400, 130, 110)]
    assert [each.cached_tokens for each in rows[:3]] == [0, 99, 100]
    for each in rows:
        assert each.tokens == generate(model, None, [each.prompt], max_new_tokens=3)[0].tokens
    check_kept_pages(scheduler.runner)


def test_a_row_waits_only_once_for_a_prefix_that_never_comes(stock_and_patched, monkeypatch):
    monkeypatch.setattr("nf4fuse.engine.paged.prefixes.Prefixes.find", lambda *_: None)
    scheduler, rows = server(stock_and_patched("llama")[1]), [row(STEM[:50], 1) for _ in range(3)]
    for newcomers in (rows[:2], rows[2:]):
        scheduler.submit(Request([each] for each in newcomers))
        scheduler.step()
    assert rows[1].tokens


def test_pages_that_were_never_scored_do_not_serve_scoring(stock_and_patched):
    scheduler = server(stock_and_patched("llama")[1])
    finished(scheduler, STEM[:200])
    first, second = (finished(scheduler, STEM[:200], 0, scores_prompt=True) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 199)
    assert first.prompt_logprobs == second.prompt_logprobs


def test_sharing_ends_at_the_first_token_that_differs(stock_and_patched):
    scheduler = server(stock_and_patched("llama")[1])
    prompts = [[*STEM[:60], token, *STEM[61:200]] for token in (1, 2)]
    assert [finished(scheduler, prompt).cached_tokens for prompt in prompts] == [0, 60]


def test_nothing_is_shared_or_drafted_across_longropes_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 32}
    patch(model := tiny.stock(tiny.save_model(tmp_path, "phi3", **changes)))
    prompts, scheduler = [STEM[:n] for n in (28, 60, 29, 61)], server(model)
    alone = [generate(model, None, [p], max_new_tokens=9, draft_tokens=0)[0] for p in prompts]
    with guessing([p + each.tokens for p, each in zip(prompts, alone, strict=True)]):
        rows = [finished(scheduler, prompt, 9) for prompt in prompts]
    assert [each.tokens for each in rows] == [each.tokens for each in alone]
    assert (rows[0].cached_tokens, rows[3].cached_tokens) == (0, 60)


@pytest.fixture
def looping(byte_model):
    return tiny.looping(load(byte_model))


@pytest.mark.parametrize("most", [1, 3])
def test_drafts_spare_steps_up_to_their_limit(looping, most):
    with reading() as plain:
        expected = generate(looping, None, [[5, 6]], max_new_tokens=50, draft_tokens=0)
    with reading() as counts:
        assert generate(looping, None, [[5, 6]], max_new_tokens=50, draft_tokens=most) == expected
    assert plain == [2] + [1] * 49
    assert len(counts) < 35 and max(counts[1:]) == 1 + most


def test_a_stop_string_ends_a_row_within_its_draft(looping):
    tokenizer = tiny.byte_tokenizer()
    for count in range(8, 16):
        options = {"max_new_tokens": 40, "stop": "a" * count}
        (made,) = generate(looping, tokenizer, ["ba"], **options)
        assert (made.text, len(made.tokens), made.finish_reason) == ("", count, "stop")


def test_a_guess_is_what_followed_the_longest_match():
    guesses = Drafter([1, 2, 3, 4, 9, 2, 5, 1, 2]).guesses()
    assert [token for token, _ in itertools.islice(guesses, 3)] == [3, 4, 9]
    assert not list(Drafter([1, 2, 3]).guesses())


def test_drafts_shrink_as_guesses_miss_and_as_the_batch_fills():
    drafter, rng = Drafter([1, 2, 3, 1, 2, 3, 1, 2]), random.Random(0)
    alone, crowded = (len(Budget(tokens, 0.2).draft(drafter, 7)) for tokens in (1, 64))
    assert alone > crowded == 0
    drafter.extend(rng.choices(range(4, 20), k=300))
    assert not Budget(1, 0.2).draft(drafter, 7)


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.5, TypeError), ("2", TypeError)])
def test_a_bad_count_of_draft_tokens(looping, value, error):
    with pytest.raises(error, match="draft_tokens"):
        generate(looping, None, [[5]], draft_tokens=value)


def test_a_head_that_is_edited_between_calls(stock_and_patched):
    _, model = stock_and_patched("llama")
    with screening() as answers:
        before = generate(model, None, [[5]], max_new_tokens=8)
        model.lm_head.weight.data.neg_()
        after = generate(model, None, [[5]], max_new_tokens=8)
    with screening(False):
        assert before != after == generate(model, None, [[5]], max_new_tokens=8)
    assert min(answers) >= 0


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_head_that_defeats_the_screen_is_soon_used_alone(stock_and_patched, name):
    _, model = stock_and_patched(name)
    model.lm_head.weight.data[:] = model.lm_head.weight.data[0].clone()
    with screening() as answers:
        (made,) = generate(model, None, [[5]], max_new_tokens=30, draft_tokens=0)
    assert (made.tokens, answers) == ([0] * 30, [UNDECIDED] * 3)


def test_without_memory_for_the_screen_the_whole_head_serves(stock_and_patched):
    _, model = stock_and_patched("llama")
    expected = generate(model, None, [[5]], max_new_tokens=30)
    with (
        mock.patch.object(cpu, "Screen", side_effect=MemoryError, WIDEST=2**16),
        pytest.warns(FallbackWarning, match="whole head") as caught,
    ):
        assert generate(model, None, [[5]], max_new_tokens=30) == expected
    assert len(caught) == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_screened_row_that_is_not_finite_fails_alone(stock_and_patched, value):
    _, model = stock_and_patched("llama")
    (expected,) = generate(model, None, [[1, 2]], max_new_tokens=2)
    model.get_input_embeddings().weight.data[0] = value
    scheduler, rows = scheduler_of(model), [row([1, 2], 2), row([0, 2], 2)]
    scheduler.submit(Request([each] for each in rows))
    with screening():
        while not scheduler.is_idle:
            scheduler.step()
    assert rows[0].tokens == expected.tokens and isinstance(rows[1].error, FloatingPointError)


@pytest.mark.triton
@pytest.mark.slow
def test_on_the_triton_kernels(stock_and_patched, triton_device):
    _, model = stock_and_patched("llama", triton_device)
    prompts, options = [[*STEM[:12], 3], [*STEM[:12], 4, 5]], {"max_length": 256}
    with tiny.on_backend("reference"):
        made = [generate(model, None, [p], max_new_tokens=6, **options)[0] for p in prompts]
        scores = [score(model, None, [prompt], **options)[0] for prompt in prompts]
    texts = [prompt + each.tokens for prompt, each in zip(prompts, made, strict=True)]
    with tiny.on_backend("triton"), guessing(texts):
        with reading() as counts:
            assert (
                generate(model, None, prompts, max_new_tokens=6, draft_tokens=3, **options) == made
            )
        assert sum(counts[:2]) < 20 and len(counts) < 6
        with reading() as counts:
            found = score(model, None, prompts, **options)
        assert sum(counts) < 20
        for ours, theirs in zip(found, scores, strict=True):
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-2)
        with reading() as counts:
            generate(model, None, prompts[:1], max_new_tokens=3, **options)
        assert counts == [13, 1, 1]  # no drafts, unless they are asked for


@pytest.mark.parametrize("limits", [{}, {"max_cache_bytes": 2**27}], ids=["usual", "named"])
def test_a_multiple_choice_set_computes_each_distinct_token_about_once(stock_and_patched, limits):
    rng = random.Random(0)

    def text(shortest, longest):
        return rng.choices(range(3, 96), k=rng.randint(shortest, longest))

    shots = [text(1100, 1130) for _ in range(20)]  # more pages than a usual pool has
    questions = [shots[number % 20] + text(10, 90) for number in range(60)]
    prompts = [question + text(1, 12) for question in questions for _ in range(4)]
    ordered = sorted(prompts)
    distinct = sum(map(len, ordered))
    for pair in itertools.pairwise(ordered):
        distinct -= [*map(operator.eq, *pair), False].index(False)
    _, model = stock_and_patched("llama")
    with reading() as computed:
        found = score(model, None, prompts, **limits)
    assert distinct <= sum(computed) < 1.1 * distinct
    assert [each.tokens for each in found] == prompts
    assert found[-1] == score(model, None, prompts[-1:])[0]


def test_a_named_cache_keeps_prefixes_as_far_as_it_goes(stock_and_patched):
    _, model = stock_and_patched("llama")
    page = scheduler_of(model).runner.cache.layout.page_bytes
    scheduler = scheduler_of(model, max_cache_bytes=300 * page)
    next(scheduler.run(row([3 + number % 90] * 200, 1) for number in range(200)))
    assert scheduler.runner.cache.pool.count == 300
