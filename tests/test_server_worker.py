"""Many clients at once. A held model fixes the order of events, so nothing here is timed."""

import asyncio
import contextlib
import json
import logging
import math
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
from serving import before_each_step, held, httpx, serving, steps, until
from solo import PROMPTS, solo_odds, solo_tokens

POISON = 200


@pytest.fixture(scope="module")
def model():
    return tiny.loaded()


@pytest.fixture
def later():
    with ThreadPoolExecutor(16) as pool:
        yield pool.submit


def expected(model, prompts, count=4):
    return [prompt + solo_tokens(model, prompt, count) for prompt in prompts]


def request_bytes(route, body):
    content = json.dumps(body).encode()
    return (
        f"{route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
    )


def test_small_requests_join_the_next_step(model, later):
    with serving(model, draft_tokens=0) as client, steps() as seen:
        with held() as is_busy:
            replies = [later(client.api, PROMPTS[:1], tokens_to_generate=9)]
            is_busy.wait()
            replies += [later(client.api, [p], tokens_to_generate=9) for p in PROMPTS[1:4]]
            client.wait_for(queue_depth=3, running_prompts=1)
        tokens = [reply.result()["tokens"][0] for reply in replies]
        assert client.metric("filler_share") == client.metric("padding_share") == 0
    assert list(map(len, seen)) == [1] + [4] * 8 + [3]
    assert tokens == expected(model, PROMPTS[:4], 9)


@pytest.mark.parametrize("size", [None, 4])
def test_on_the_transformers_runner_small_requests_share_a_padded_batch(later, size):
    model = tiny.dense()
    server = serving(model, on_engine=False, micro_batch_size=size)
    with server as client, tiny.watching(model) as seen:
        with held(stock_model=model) as is_busy:
            replies = [later(client.api, PROMPTS[:1], tokens_to_generate=9)]
            is_busy.wait()
            replies += [later(client.api, [p], tokens_to_generate=9) for p in PROMPTS[1:4]]
            client.wait_for(queue_depth=3, running_prompts=1)
            assert client.get("/health").json() == {"status": "ok"}
        tokens = [reply.result()["tokens"][0] for reply in replies]
        assert [len(ids) for ids in seen] == ([4] * 10 if size else [1, 3] + [4] * 8)
        assert client.metric("generated_tokens_total") == 36
        assert client.metric("prompt_tokens_total") == 5 + 1 + 9 + 3
        assert client.metric("filler_share") == (4 / 40 if size else 0)
        assert client.metric("padding_share") == (8 + 6) / (5 + 27 + 32)
    assert tokens == expected(model, PROMPTS[:4], 9)


@pytest.mark.parametrize("scores", [False, True], ids=["generation", "scoring"])
def test_a_huge_request_does_not_starve_a_small_one(model, later, scores):
    fields = {"tokens_to_generate": 0, "logprobs": True} if scores else {"tokens_to_generate": 30}
    with serving(model, micro_batch_size=4) as client, steps() as seen:
        with held() as is_busy:
            huge = later(client.api, [[7, 7]] * 40, **fields)
            is_busy.wait()
            small = later(client.api, [[9]], tokens_to_generate=1)
            client.wait_for(queue_depth=37)
        assert len(huge.result()["tokens"]) == 40
    assert [[9] in rows for rows in seen].index(True) <= 2
    assert small.result()["tokens"] == expected(model, [[9]], 1)


@pytest.mark.parametrize(("new", "latest"), [(1, 50), (2, 100)], ids=["brief", "longer"])
def test_many_large_requests_delay_a_small_one_by_a_batch_at_most(model, later, new, latest):
    with serving(model, micro_batch_size=2, draft_tokens=0) as client, steps() as seen:
        with held() as is_busy:
            large = []
            for _ in range(4):
                large.append(later(client.api, [[7, 7]] * 6, tokens_to_generate=20))
                is_busy.wait()  # so that the held step has the first one's rows alone
            client.wait_for(queue_depth=22)
            later(client.api, [[9, 9, 9]], tokens_to_generate=new)
            client.wait_for(queue_depth=23)
        assert all(reply.result() for reply in large)
    assert [[9, 9, 9] in rows for rows in seen].index(True) <= latest  # of 240


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
@pytest.mark.slow
def test_clients_that_stall_do_not_hold_up_the_shutdown(model, monkeypatch):
    monkeypatch.setattr("nf4fuse.server.bodies.SILENCE_SECONDS", 1)
    data = request_bytes("PUT /detokenize", {"seqs": [[0] * 2**21]})
    with socket.socket() as deaf, socket.socket() as mute, serving(model) as client:
        for connection, sent in ((mute, data[:200]), (deaf, data)):
            connection.connect(("127.0.0.1", client.base_url.port))
            connection.sendall(sent)
        assert (mute.recv(12), deaf.recv(12)) == (b"HTTP/1.1 408", b"HTTP/1.1 200")


def test_a_token_budget_holds_across_requests(model, later):
    with serving(model, token_budget=30) as client, steps() as seen:
        with held() as is_busy:
            replies = [later(client.api, [[7] * 6], user=str(i)) for i in range(8)]
            is_busy.wait()
            until(lambda: client.metric("queue_depth") + client.metric("running_prompts") == 8)
        assert len({str(reply.result()) for reply in replies}) == 1
    assert max(sum(map(len, rows)) for rows in seen) <= 30


def test_a_full_queue_refuses_at_once(model, later):
    with serving(model, micro_batch_size=1, max_queue=3) as client:
        with held():
            first = later(client.api, PROMPTS[:3])
            client.wait_for(queue_depth=2)
            response = client.put("/api", json={"prompts": PROMPTS[:2]})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert "2 of at most 3" in response.json()["message"]
        assert first.result()["tokens"] == expected(model, PROMPTS[:3])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_rows_cancelled(model, stream):
    body = {"prompt": PROMPTS, "max_tokens": 1000, "stream": stream}
    with serving(model, micro_batch_size=4) as client, steps() as seen:
        with held() as is_busy:
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
                connection.sendall(request_bytes("POST /v1/completions", body))
                is_busy.wait()
                client.wait_for(queue_depth=5)
            client.wait_for(queue_depth=0)
        client.wait_for(running_prompts=0)
        until(lambda: client.metric("requests_total", route="/v1/completions", status="499"))
    assert len(seen) == 1


def _raise(inputs):
    if POISON in inputs.ids:
        raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize(("fault", "message"), [(_raise, "no room"), (id, "not finite")])
def test_a_failing_request_fails_alone(later, fault, message, logprobs):
    model = tiny.loaded()
    model.model.embed_tokens.weight.data[POISON] = math.nan
    fields = {"logprobs": logprobs, "tokens_to_generate": 4, "top_k": 1}
    with serving(model, micro_batch_size=4) as client, before_each_step(fault):
        with held() as is_busy:
            replies = [later(client.api, PROMPTS[:1], **fields)]
            is_busy.wait()
            bad = later(client.put, "/api", json=fields | {"prompts": [[5, POISON, 5]]})
            replies += [later(client.api, [prompt], **fields) for prompt in PROMPTS[1:4]]
            client.wait_for(queue_depth=4)
        assert bad.result().status_code == 500
        assert message in bad.result().json()["message"]
        tokens = [reply.result()["tokens"][0] for reply in replies]
        tokens += client.api(PROMPTS[4:5])["tokens"]
    assert tokens == expected(model, PROMPTS[:5])


def test_the_log_has_a_line_for_a_request_and_no_text(model, caplog):
    with caplog.at_level(logging.INFO, "nf4fuse.server"), serving(model) as client:
        client.api(["secret", "secret"])
        client.api(["secret"], no_log=True)
        client.put("/api?secret", json={"prompts": [["secret"]]})
        client.get("/secret")
    lines = [r.getMessage() for r in caplog.records if r.name == "nf4fuse.server"]
    assert [line.split()[1:4] for line in lines] == [
        ["PUT", "/api", "200"], ["PUT", "/api", "400"], ["GET", "other", "404"],
    ]  # fmt: skip
    assert lines[0].endswith("prompts=2 prompt_tokens=12 new_tokens=8")
    assert "secret" not in str(lines)


def test_the_key_guards_every_route_but_health(model):
    from nf4fuse.server.app import _ROUTES

    with serving(model, api_key="sésame") as client:
        for method, path, _ in _ROUTES:
            for key in (b"", b"Bearer", b"Bearer \xff", "Basic sésame".encode()):
                status = client.request(method, path, headers={"authorization": key}).status_code
                assert status == (200 if path == "/health" else 401)
        client.headers = httpx.Headers({"authorization": "bearer sésame".encode()})
        assert client.get("/metrics").status_code == 200


@pytest.mark.slow
def test_2000_mixed_requests_at_once_lose_and_cross_nothing(model):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 4500:
        pytest.skip(f"needs 4,500 open files, and the limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4500), hard))
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 96), k=rng.randint(1, 9)) for _ in range(60)]
    wholes, odds = expected(model, prompts), [solo_odds(model, p)[0] for p in prompts]
    plans = [
        (
            rng.choice(["generate", "score", "bad", "leave"]),
            rng.sample(range(60), rng.randint(1, 3)),
        )
        for _ in range(2000)
    ]

    async def ask(port, number, kind, chosen):
        new = {"score": 0, "leave": 500}.get(kind, 1 + number % 4)
        body = {"prompts": [prompts[i] for i in chosen] + [[-1 - number]] * (kind == "bad")}
        body |= {"tokens_to_generate": new, "top_k": 1, "logprobs": kind == "score"}
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            data = request_bytes("PUT /api", body)
            writer.write(data[: -9 if kind == "leave" and number % 3 == 0 else None])
            if kind == "leave":
                return await asyncio.sleep(number % 7)
            head = (await reader.readuntil(b"\r\n\r\n")).decode().split()
            reply = json.loads(
                await reader.readexactly(int(head[head.index("content-length:") + 1]))
            )
        assert head[1] == ("400" if kind == "bad" else "200"), reply
        if kind == "bad":
            assert f"prompts[{len(chosen)}] has the id {-1 - number} " in reply["message"]
        else:
            assert reply["tokens"] == [wholes[i][: len(prompts[i]) + new] for i in chosen]
        if kind == "score":
            assert reply["logprobs"] == [pytest.approx(odds[i], abs=1e-3) for i in chosen]

    async def ask_all(port):
        async with asyncio.timeout(300):
            await asyncio.gather(*(ask(port, n, *plan) for n, plan in enumerate(plans)))

    with serving(model, micro_batch_size=16) as client, steps() as seen:
        asyncio.run(ask_all(client.base_url.port))
        client.wait_for(queue_depth=0, running_prompts=0)
        until(lambda: client.metric("request_seconds_count", route="/api") == 2000)
    assert max(map(len, seen)) > 3  # requests shared steps
