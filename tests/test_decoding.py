"""What the server asks of the transformers runner: batches that join, beams, and logprobs."""

import pytest
import torch

import tiny
from nf4fuse.engine import logprobs
from nf4fuse.engine.beams import Search
from nf4fuse.engine.model import Model
from nf4fuse.engine.padded import batch as padded
from nf4fuse.engine.rows import Request
from solo import PROMPTS, row, scheduler_of, solo_logits, solo_odds, solo_tokens
from tiny import dense, watching


def run(model, groups, size=None):
    scheduler = scheduler_of(model, micro_batch_size=size)
    scheduler.submit(Request(each if isinstance(each, list) else [each] for each in groups))
    while not scheduler.is_idle:
        scheduler.step_or_raise()


@pytest.mark.parametrize("name", [*tiny.ONLY_ATTENTION, "gpt2"])
def test_a_long_padded_batch_is_read_in_pieces(monkeypatch, name):
    monkeypatch.setattr(padded, "_PIECE", 5)
    model, prompts = dense(name), [list(range(3, 15)), [7, 8, 9]]
    rows = [row(prompt, 3) for prompt in prompts]
    with watching(model) as seen:
        run(model, rows)
    assert [ids.shape[1] for ids in seen] == [5, 5, 2, 1, 1]
    assert [each.tokens for each in rows] == [solo_tokens(model, prompt, 3) for prompt in prompts]


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "bloom", "mpt", "falcon-alibi"])
def test_batches_join_without_reading_their_prompts_again(stock_and_patched, name, size):
    stock, patched = stock_and_patched(name)
    model = Model(patched)
    # The longest row ends first, so the last to join finds a cache that is cut on the left.
    arrivals = {0: [row(PROMPTS[1], 12)], 1: [row(PROMPTS[5], 3), row(PROMPTS[3], 9)]}
    arrivals[6] = [row(PROMPTS[6], 4)]
    batch = None
    with watching(patched) as seen, torch.no_grad():
        for step in range(12):
            if step in arrivals:
                other, batch = batch, padded.PaddedBatch(model, arrivals[step], size)
                batch.step()
                if other:
                    assert batch.may_join(other)
                    batch.absorb(other)
            batch.step()
    assert [ids.shape[1] for ids in seen if ids.shape[1] > 1] == [12, 2]
    assert not size or {len(ids) for ids in seen} == {size}
    for each in (each for rows in arrivals.values() for each in rows):
        assert each.tokens == solo_tokens(stock, each.prompt, each.params.max_new_tokens)


def test_batches_that_take_turns_keep_their_own_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    model = dense(rope_parameters=rope, max_position_embeddings=4)
    alone, turns = ([row(PROMPTS[5] * 3, 6), row(PROMPTS[0], 6, logprobs=0)] for _ in range(2))
    for _ in scheduler_of(model, 64).run(alone[1:]):
        pass
    for _ in zip(*(scheduler_of(model, 64).run([each]) for each in turns), strict=True):
        pass
    assert turns[1].logprobs == alone[1].logprobs


@pytest.mark.parametrize("penalty", [1.0, 0.0, 2.0])
@pytest.mark.parametrize(("name", "size"), [("llama", None), ("bloom", 7), ("mamba", 6)])
def test_beams_are_those_of_transformers(name, size, penalty):
    model, prompts = dense(name), [PROMPTS[2], PROMPTS[4 if name == "mamba" else 3]]
    ends = [solo_tokens(model, prompts[0], 3)[-1], solo_tokens(model, prompts[1], 2)[-1]]
    searches = [Search(3, penalty) for _ in prompts]
    pairs = list(zip(prompts, searches, strict=True))
    run(model, [[row(p, 6, ends, search=search) for _ in range(3)] for p, search in pairs], size)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": penalty}
    options |= {"return_dict_in_generate": True, "output_scores": True, "use_cache": False}
    for prompt, search in pairs:
        ids, mask = torch.tensor([prompt]), torch.ones(1, len(prompt), dtype=torch.long)
        out = model.generate(
            ids, attention_mask=mask, max_new_tokens=6, eos_token_id=ends, **options
        )
        scores = [beam.score for beam in search.best]
        assert scores == pytest.approx(out.sequences_scores.tolist(), abs=1e-3)
        for beam, expected in zip(search.best, out.sequences[:, len(prompt) :], strict=True):
            assert beam.tokens == expected.tolist()[: len(beam.tokens)]
            assert len(beam.tokens) == 6 or beam.tokens[-1] in ends


@pytest.mark.parametrize(("new", "calls"), [(0, 1), (1, 1), (3, 3)])
def test_odds_of_a_prompt_and_its_new_tokens(new, calls, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 4 * tiny.BYTE_VOCABULARY)
    model, rows = dense(), [row(p, new, logprobs=2, scores_prompt=True) for p in PROMPTS]
    with watching(model) as seen:
        run(model, rows)
    assert len(seen) == calls
    for each in rows:
        assert each.tokens == solo_tokens(model, each.prompt, new)
        tokens, odds = each.prompt + each.tokens, each.prompt_logprobs.then(each.logprobs)
        values, is_greedy = solo_odds(model, tokens)
        assert (odds.values, odds.is_greedy) == (pytest.approx(values, abs=1e-3), is_greedy)
        best = solo_logits(model, tokens)[:-1].topk(2).indices.tolist()
        assert [[token for token, _ in top] for top in odds.top] == best
