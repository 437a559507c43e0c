"""The time to recommend for one user and for all, beside RecTools' SASRec, and the server's latency and rate.

Both models train for one epoch, as the time does not depend on how good they are. Loading is not counted.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
from environments import BENCHMARKS_DIRECTORY, get_peer_python
from load import post_requests

import distrec


def measure_median_seconds(call: Callable[..., object], arguments: list) -> float:
    times = []
    for argument in arguments:
        started = time.perf_counter()
        call(argument)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def benchmark_server(run: str, users: list[str]) -> None:
    command = [sys.executable, "-m", "distrec", "serve", run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr or () if (found := re.search(r"http://.*:(\d+)", line)))
            post_requests(port, [{"user_id": user} for user in users[:100]], 8)
            rates = []
            for clients, count in ((1, 1000), (64, 5000)):
                started = time.perf_counter()
                responses = post_requests(
                    port, [{"user_id": users[each % len(users)]} for each in range(count)], clients
                )
                rates.append(count / (time.perf_counter() - started))
                assert {status for status, _, _ in responses} == {200}
                p50, p99 = 1000 * np.quantile([latency for _, _, latency in responses], [0.5, 0.99])
                print(f"HTTP, {clients} at once: p50 {p50:.1f} ms, p99 {p99:.1f} ms, {rates[-1]:.0f} requests a second")
            print(f"Under load the server does {rates[1] / rates[0]:.1f} times its one-client rate")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", required=True, help="Parquet, with user_id, item_id and timestamp")
    parser.add_argument("--items")
    options = parser.parse_args()
    command = [
        get_peer_python("rectools"),
        BENCHMARKS_DIRECTORY / "peers" / "rectools_sasrec.py",
        options.events,
        "--time-recommending",
    ]
    peer = json.loads(subprocess.check_output(command))
    print(f"RecTools: one user {1000 * peer['one']:.1f} ms, all users {peer['all']:.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        run = distrec.train(
            "mabsrec", options.events, options.items, f"{directory}/run", epochs=1, refit=False, quiet=True
        )
        model = distrec.load(run)
        users = model.users.get_user_ids(model.users.shards[0]).to_pylist()
        assert model.top_k_recommender.reranker is not None
        for name, reranker in (("with the ranker", model.top_k_recommender.reranker), ("the network alone", None)):
            model.top_k_recommender.reranker = reranker
            one, all_users = (
                measure_median_seconds(model.recommend, users[:200]),
                measure_median_seconds(model.recommend, [None] * 3),
            )
            print(
                f"distrec, {name}: one user {1000 * one:.1f} ms ({peer['one'] / one:.1f} times as fast), "
                f"all users {all_users:.2f} s ({peer['all'] / all_users:.2f} times as fast)"
            )
        benchmark_server(run.path, users)


if __name__ == "__main__":
    main()
