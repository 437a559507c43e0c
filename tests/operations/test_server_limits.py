"""What one client can cost the others, against `distrec serve` as a process on loopback."""

import asyncio
import contextlib
import re
import resource
import signal
import socket
import threading
from itertools import cycle, islice

import httpx
import psutil
import pyarrow as pa
import pytest

import distrec
from benchmarks.load import encode_request, open_connections, read_response, run_server
from distrec.serving import admission, connections
from distrec.serving.batching import RequestBatcher
from distrec.serving.messages import RecommendRequestBody
from tests.polling import wait_until

SMALL_REQUEST = encode_request({"user_id": "12381"})
PARTIAL_REQUESTS = [b"", SMALL_REQUEST[:20], SMALL_REQUEST[:-1]]
DESCRIPTOR_LIMIT = 1024


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The ids are saved as pandas saves an integer column that has a missing value. User 12381 has items 1 and 2."""
    directory = tmp_path_factory.mktemp("server")
    pairs = [(12381, 1), (12381, 2), *((user, 1 + (user + step) % 6) for user in range(20) for step in range(4))]
    rows = [f"{user}.0,{item}.0,{1_700_000_000 + 3600 * index}\n" for index, (user, item) in enumerate(pairs)]
    (directory / "events.csv").write_text("".join(["user_id,item_id,timestamp\n", *rows]))
    items = pa.table({"item_id": range(1, 7), "categories": [["Hair"]] * 2 + [["Makeup"]] * 2 + [["Nails"]] * 2})
    return distrec.train("pairs", directory / "events.csv", items, directory / "run", quiet=True).path


@pytest.fixture(scope="module", autouse=True)
def _raise_descriptor_limit():
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2 * DESCRIPTOR_LIMIT), hard_limit))


@pytest.fixture(scope="module")
def server(run):
    # With a timeout longer than any test, only the connection limit can make room for a new client.
    with run_server(run, "--timeout=600", "--poll=0.05", descriptor_limit=DESCRIPTOR_LIMIT) as process_and_port:
        yield process_and_port


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=f"http://127.0.0.1:{server[1]}", headers={"connection": "close"}, timeout=30) as client:
        yield client


def post_recommend(client, **body):
    return client.post("/v1/recommend", json=body).raise_for_status().json()


def get_item_ids(client, **body):
    return {item["item_id"] for item in post_recommend(client, **body)["items"]}


def sum_metric(client, pattern):
    return sum(map(float, re.findall(rf"(?m)^distrec_{pattern} (\S+)$", client.get("/metrics").text)))


def read_status(connection):
    return int(connection.recv(12, socket.MSG_WAITALL)[-3:])


@contextlib.contextmanager
def suspend_process(process):
    """Whatever clients do inside the context reaches the server at once."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_a_request_without_a_user_gets_the_popular_items(client):
    response = post_recommend(client, k=3)
    assert (len(response["items"]), response["cold"]) == (3, True)
    assert response == post_recommend(client, user_id="unknown", k=3)


def test_lookups_normalize_ids_and_categories(client, run):
    expected = post_recommend(client, user_id="12381")
    assert not expected["cold"]
    for user_id in ("12381.0", 12381.0, 12381, " 12381 "):
        assert post_recommend(client, user_id=user_id) == expected
    assert post_recommend(client, history=["1.0", 2.0]) == post_recommend(client, history=["1", "2"])
    assert post_recommend(client, user_id="12381.5")["cold"]
    assert get_item_ids(client, categories=[" makeup"]) == {"3", "4"}
    for allow in (["3.0", 4], [" 3", "4.0"] * 100, [3, 4] * 100):
        assert get_item_ids(client, allow=allow, deny=["4.0"]) == {"3"}
    assert client.post("/v1/recommend", json={"allow": ["3", " "] * 100}).status_code == 422
    assert not any(distrec.load(run).recommend("12381.0")["cold"].to_pylist())


@pytest.mark.parametrize(
    ("body", "expected_reason"),
    [
        ({"allow": ["unknown"]}, "allow has no item that the model knows"),
        ({"categories": ["Garden"]}, "no item is in any of the requested categories"),
        ({"deny": list(range(1, 7))}, "deny has every item"),
        ({"allow": [1], "categories": ["Nails"]}, "no item passes all of these filters: allow, categories"),
        ({"user_id": 12381, "categories": ["Hair"], "exclude_seen": True}, "history excludes every item that passes"),
    ],
)
def test_an_empty_list_has_a_reason(client, body, expected_reason):
    response = post_recommend(client, **body)
    assert response["items"] == []
    assert expected_reason in response["reason"]


def test_stalled_connections_block_neither_a_new_client_nor_polling(server, client):
    process, port = server
    with suspend_process(process):
        stack = contextlib.ExitStack()
        stalled = stack.enter_context(open_connections(port, islice(cycle(PARTIAL_REQUESTS), 1100)))
    with stack:
        assert post_recommend(client, user_id="12381")["items"]
        assert [read_status(connection) for connection in stalled[:3]] == [503] * 3
        assert psutil.Process(process.pid).num_fds() < DESCRIPTOR_LIMIT - connections.RESERVED_DESCRIPTORS // 2
        stalled[-1].sendall(SMALL_REQUEST[len(PARTIAL_REQUESTS[1099 % 3]) :])
        assert read_status(stalled[-1]) == 200
        assert sum_metric(client, r"load_failures_total\S+") == 0


def test_headers_pipelining_and_buffered_bodies_are_bounded(server, client):
    port = server[1]
    with open_connections(port, [b"GET /healthz HTTP/1.1\r\nx: " + b"x" * connections.MAX_HEADER_BYTES]) as [
        connection
    ]:
        assert read_status(connection) == 431
    with open_connections(port, [SMALL_REQUEST * 2 * connections.MAX_PIPELINED_REQUESTS]) as [connection]:
        assert read_status(connection) == 400
    large_body = {"deny": ["x" * 4000] * 240}
    partial_request = encode_request(large_body)[:-1]
    with open_connections(port, [partial_request] * (admission.MAX_BUFFERED_BYTES // len(partial_request) + 2)):
        wait_until(
            lambda: (
                client.post("/v1/recommend", json=large_body, headers={"connection": "keep-alive"}).status_code == 503
            )
        )
        assert post_recommend(client)["items"]
    wait_until(
        lambda: client.post("/v1/recommend", json=large_body, headers={"connection": "keep-alive"}).status_code == 200
    )


def test_requests_of_disconnected_clients_are_dropped(server, client):
    process, port = server
    pattern = r'requests_total\S+status="499"}'
    initial_count = sum_metric(client, pattern)
    # Each has its own filter, and so would need its own forward pass.
    requests = [encode_request({"user_id": "12381", "deny": [index]}) for index in range(300)]
    with suspend_process(process), open_connections(port, requests):
        pass
    assert post_recommend(client, user_id="12381")["items"]
    wait_until(lambda: sum_metric(client, pattern) - initial_count > 250)


def test_a_small_request_overtakes_large_ones(server):
    history = [{"item_id": 1 + index % 6, "timestamp": 1_800_000_000 + index} for index in range(5000)]
    completion_order = []

    async def post_request(name, request, sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", server[1])
        writer.write(request)
        await writer.drain()
        sent.set_result(None)
        completion_order.append((name, (await read_response(reader))[0]))
        writer.close()

    async def post_all():
        async with asyncio.TaskGroup() as tasks:
            for name, request in [("large", encode_request({"history": history}))] * 32 + [("small", SMALL_REQUEST)]:
                tasks.create_task(post_request(name, request, sent := asyncio.Future()))
                await sent
            completion_order.clear()

    asyncio.run(post_all())
    assert {status for _, status in completion_order} == {200}
    assert completion_order.index(("small", 200)) < 8


def test_timeouts_and_the_drain_on_sigterm(run):
    with run_server(run, "--timeout=1", "--drain=3") as (process, port):
        with open_connections(port, [*PARTIAL_REQUESTS, SMALL_REQUEST]) as (*stalled, idle):
            assert read_status(idle) == 200
            assert [read_status(connection) for connection in stalled] == [408] * 3
            # An idle keep-alive connection outlasts the timeout, which starts again with its next byte.
            idle.sendall(b"\r\n")
            assert b"HTTP/1.1 408" in idle.makefile("rb").read()

        with contextlib.ExitStack() as stack:
            with suspend_process(process):
                burst = stack.enter_context(open_connections(port, [SMALL_REQUEST] * 300))
                process.terminate()
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/readyz").status_code == 503)
            burst += stack.enter_context(open_connections(port, [SMALL_REQUEST] * 10))
            assert {read_status(connection) for connection in burst} == {200}
        process.wait(timeout=30)


def collect_batches(bodies, cancelled_indices=()):
    """Submit all bodies at once, and return the batches that the model gets, as lists of indices."""
    batches = []

    def handle_batch(batch):
        batches.append([body.user_id for body in batch])
        yield
        return batches[-1]

    async def submit_all():
        batcher = RequestBatcher(handle_batch)
        requests = [RecommendRequestBody(user_id=index, **body) for index, body in enumerate(bodies)]
        tasks = [asyncio.create_task(batcher.submit_request(request)) for request in requests]
        await asyncio.sleep(0)
        for index in cancelled_indices:
            tasks[index].cancel()
        processing = asyncio.create_task(batcher.process_queues())
        await asyncio.wait(tasks)
        assert all(task.cancelled() or task.result() == index for index, task in enumerate(tasks))
        processing.cancel()

    asyncio.run(submit_all())
    return batches


def test_queued_requests_with_equal_filters_are_batched():
    assert list(map(len, collect_batches([{}] * 200))) == [128, 72]
    assert collect_batches([{"deny": ["a"]}, {}] * 2) == [[0, 2], [1, 3]]


def test_cancelled_requests_do_not_reach_the_model():
    assert collect_batches([{}] * 4, cancelled_indices=(0, 2)) == [[1, 3]]


def test_a_small_request_runs_between_the_steps_of_a_large_one():
    has_started, has_small_result = threading.Event(), threading.Event()

    def handle_batch(batch):
        has_started.set()
        while batch[0].history and not has_small_result.is_set():
            yield
        return [batch[0].user_id]

    async def submit_both():
        batcher = RequestBatcher(handle_batch)
        processing = asyncio.create_task(batcher.process_queues())
        large = asyncio.create_task(batcher.submit_request(RecommendRequestBody(user_id=1, history=["a"] * 5000)))
        await asyncio.to_thread(has_started.wait)
        try:
            assert await asyncio.wait_for(batcher.submit_request(RecommendRequestBody(user_id=2)), 30) == 2
        finally:
            has_small_result.set()
        assert await large == 1
        processing.cancel()

    asyncio.run(submit_both())
