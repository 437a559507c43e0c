"""What other clients cost a small request: stalled connections, requests at the size limits, and disconnects.

RUN is a trained model. The small request is a known user's top 10, sent by one client in a loop.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import time
from itertools import cycle, islice
from typing import Any

import numpy as np
import pyarrow as pa

import distrec
from benchmarks.load import encode_request, open_connections, post_requests, read_response, run_server
from distrec.serving import messages

STALLED_CONNECTIONS = 1100
DESCRIPTOR_LIMIT = 1024
LARGE_CLIENTS = 32


def build_large_requests(model: Any, user_ids: list[str]) -> dict[str, bytes]:
    def take_items(count: int) -> list[str]:
        return list(islice(cycle(model.item_ids.to_pylist()), count))

    times = np.datetime_as_string(np.datetime64("2030-01-01T00:00:00") + 60 * np.arange(messages.MAX_HISTORY_LENGTH))
    history = [{"item_id": item, "timestamp": at} for item, at in zip(take_items(len(times)), times, strict=True)]
    item_ids, user = take_items(messages.MAX_LIST_LENGTH), {"user_id": user_ids[0]}
    filters = {"allow": item_ids, "deny": item_ids[:100] * (len(item_ids) // 100)}
    bodies = {
        f"{len(history):,} timestamped events": {"history": history},
        f"k={messages.MAX_K:,}": user | {"k": messages.MAX_K},
        f"{len(item_ids):,} ids in allow and in deny": user | filters,
        "all of these limits": user | filters | {"history": history, "k": messages.MAX_K},
    }
    requests = {name: encode_request(body) for name, body in bodies.items()}
    pairs = [{"user_id": user, "item_id": item} for user, item in zip(cycle(user_ids), item_ids, strict=False)]
    try:
        model.predict(pa.Table.from_pylist(pairs[:1]))
    except distrec.InputError:
        return requests
    while len(json.dumps({"pairs": pairs})) > messages.MAX_BODY_BYTES:
        del pairs[-100:]
    return requests | {f"{len(pairs):,} pairs": encode_request({"pairs": pairs}, "/v1/predict")}


def send_forever(port: int, request: bytes, response_count: Any) -> None:
    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while True:
            writer.write(request)
            status, content = await read_response(reader)
            assert status == 200, content
            response_count.value += 1

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(LARGE_CLIENTS)))

    asyncio.run(run_clients())


def measure_latency(port: int, user_ids: list[str], count: int) -> tuple[float, float]:
    """Return p50 and p99 in milliseconds."""
    responses = post_requests(port, [{"user_id": user} for user in islice(cycle(user_ids), count)], 1)
    assert {status for status, _, _ in responses} == {200}
    p50, p99 = 1000 * np.quantile([seconds for _, _, seconds in responses], [0.5, 0.99])
    return p50, p99


def measure_beside_large_requests(port: int, user_ids: list[str], count: int, name: str, request: bytes) -> None:
    idle_p50, idle_p99 = measure_latency(port, user_ids, count)
    response_count = multiprocessing.Value("q", 0)
    clients = multiprocessing.Process(target=send_forever, args=(port, request, response_count))
    clients.start()
    try:
        while response_count.value < LARGE_CLIENTS and clients.is_alive():
            time.sleep(0.1)
        start_time, start_count = time.perf_counter(), response_count.value
        p50, p99 = measure_latency(port, user_ids, count)
        rate = (response_count.value - start_count) / (time.perf_counter() - start_time)
        assert clients.is_alive()
    finally:
        clients.terminate()
        clients.join()
    print(
        f"Beside {LARGE_CLIENTS} clients with {name} ({rate:.0f} a second): p50 {p50:.1f} ms, p99 {p99:.1f} ms; "
        f"idle: {idle_p50:.1f} and {idle_p99:.1f} ms; p99 ratio {p99 / idle_p99:.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--requests", type=int, default=500, help="small requests per measurement")
    options = parser.parse_args()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 4 * STALLED_CONNECTIONS), hard_limit))
    model = distrec.load(options.run)
    user_ids = model.users.get_user_ids(model.users.shards[0]).to_pylist()
    with run_server(options.run, descriptor_limit=DESCRIPTOR_LIMIT) as (_, port):
        measure_latency(port, user_ids, 50)
        request = encode_request({"user_id": user_ids[0]})
        with open_connections(port, islice(cycle([b"", request[:20], request[:-1]]), STALLED_CONNECTIONS)):
            latency = measure_latency(port, user_ids, 1)[0]
        print(f"Beside {STALLED_CONNECTIONS:,} stalled connections, {DESCRIPTOR_LIMIT:,} descriptors: {latency:.0f} ms")
        item_ids = islice(cycle(model.item_ids.to_pylist()), 300)
        with open_connections(port, [encode_request({"user_id": user_ids[0], "deny": [item]}) for item in item_ids]):
            pass
        print(f"After 300 requests whose clients have disconnected: {measure_latency(port, user_ids, 1)[0]:.0f} ms")
        for name, request in build_large_requests(model, user_ids).items():
            measure_beside_large_requests(port, user_ids, options.requests, name, request)


if __name__ == "__main__":
    main()
