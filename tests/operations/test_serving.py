"""The HTTP API and model reloading."""

import contextlib
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from fastapi.testclient import TestClient

import distrec
from benchmarks.load import post_requests, run_server
from distrec.artifacts import forgetting
from distrec.artifacts.registry import ModelRegistry
from distrec.core import prometheus, storage
from distrec.core.errors import InputError
from distrec.core.prometheus import ServerMetrics
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.serving.app import create_app
from distrec.serving.batching import run_all_steps
from distrec.serving.handler import ModelHandler
from distrec.serving.messages import RecommendRequestBody
from distrec.serving.reloader import ModelReloader
from distrec.serving.server import create_listener
from distrec.workflows import promotion
from tests.next_item.support import build_event_table
from tests.operations.support import ITEMS, get_events_until, run_retrain
from tests.polling import wait_until

USERS = get_events_until(0)["user_id"].unique().to_pylist()


@contextlib.contextmanager
def serve_in_process(uri, token=None, available=None, wait=False, queue=100):
    reloader = ModelReloader(str(uri), available and str(available), "cpu", ServerMetrics())
    reloader.load_initial_model(wait)
    with TestClient(create_app(reloader, token, queue, 0.02, threading.Event())) as client:
        yield client


@pytest.fixture(scope="module")
def client(two_version_registry):
    with serve_in_process(two_version_registry) as client:
        yield client


def post_recommend(client, **body):
    response = client.post("/v1/recommend", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def get_item_ids(client, **body):
    return [item["item_id"] for item in post_recommend(client, **body)["items"]]


def count_load_failures(client, resource):
    return float(re.search(rf'distrec_load_failures_total{{what="{resource}"}} (.+)', client.get("/metrics").text)[1])


def test_a_user_a_history_and_both_give_the_lists_of_recommend(client, two_version_registry):
    model, user = distrec.load(two_version_registry), USERS[0]
    events = get_events_until(1).filter(pc.field("user_id") == user).sort_by("timestamp")
    history, expected = events.drop_columns("user_id").to_pylist(), model.recommend(user).select(["item_id", "score"])
    assert post_recommend(client, user_id=user) == {"items": expected.to_pylist(), "model_version": "v2", "cold": False}
    at = "2030-01-01"
    assert post_recommend(client, history=history, at=at) == post_recommend(client, user_id=user, at=at)
    extra = {"item_id": expected["item_id"][0].as_py(), "timestamp": at, "event_type": "view"}
    assert post_recommend(client, user_id=user, history=[extra]) == post_recommend(
        client, history=[*history, extra["item_id"]], at=at
    )
    assert post_recommend(client, user_id="stranger")["cold"]


def test_at_sets_the_time_of_a_request(client, two_version_registry):
    model, last_event = distrec.load(two_version_registry), get_events_until(1).sort_by("timestamp").to_pylist()[-1]
    user, at = last_event["user_id"], last_event["timestamp"] + 5 * 86_400
    expected = model.recommend(user, at=at).select(["item_id", "score"]).to_pylist()
    assert (
        post_recommend(client, user_id=user, at=at)["items"]
        == expected
        != post_recommend(client, user_id=user)["items"]
    )
    assert client.post("/v1/recommend", json={"user_id": user, "at": "later"}).status_code == 422


def test_filters_apply_before_top_k_selection(client):
    ranked_ids = get_item_ids(client, user_id=USERS[0], k=1000)
    assert set(get_item_ids(client, user_id=USERS[0], k=5, allow=[*ranked_ids[-5:], "no such item"])) == set(
        ranked_ids[-5:]
    )
    assert not set(get_item_ids(client, user_id=USERS[0], deny=ranked_ids[:300])) & set(ranked_ids[:300])
    guitars = {row["item_id"] for row in ITEMS.to_pylist() if row["categories"] == ["Guitar"]}
    assert len(set(get_item_ids(client, user_id=USERS[0], categories=["Guitar"])) & guitars) == 10
    assert get_item_ids(client, user_id=USERS[0], allow=[]) == []


def test_a_batch_gives_each_request_its_own_result(two_version_registry):
    handler, some = ModelHandler(distrec.load(two_version_registry), None), ITEMS["item_id"][:3].to_pylist()
    bodies = [{"user_id": user, "k": k} for k, user in enumerate(USERS[:5], 1)]
    bodies += [{"history": some}, {"user_id": " "}, {"user_id": USERS[1], "history": some[:1]}]
    request_bodies = [RecommendRequestBody(**body) for body in bodies]
    for request_body, response in zip(request_bodies, run_all_steps(handler.handle_batch(request_bodies)), strict=True):
        [alone] = run_all_steps(handler.handle_batch([request_body]))
        if request_body.user_id == " ":
            assert isinstance(response, InputError)
        else:
            assert [each["item_id"] for each in response["items"]] == [each["item_id"] for each in alone["items"]]
            np.testing.assert_allclose(
                *([item["score"] for item in each["items"]] for each in (response, alone)), atol=1e-4
            )


@pytest.mark.parametrize(
    ("body", "status", "expected_message"),
    [
        ('{"history": ["a", {"item": "a"}]}', 422, "history.1.item_id: Field required"),
        ('{"user_id": "u", "k": 1001}', 422, "k: Input should be less than or equal to 1000"),
        ('{"user": "u"}', 422, "user: Extra inputs"),
        ('{"user_id": true}', 422, "user_id: "),
        ('{"user_id": "\\ud800"}', 422, "user_id: "),
        ('{"user_id": "u", "novelty": NaN}', 422, "novelty: "),
        ('{"history": [{"item_id": "a", "timestamp": "soon"}]}', 422, "soon"),
        ('{"history": [' + "1," * 5000 + "1]}", 422, "at most 5000"),
        ("{", 422, "JSON"),
        (" " * 1_000_001, 413, "Too Large"),
    ],
    ids=range(10),
)
def test_an_invalid_request_gets_the_cause(client, body, status, expected_message):
    response = client.post("/v1/recommend", content=body, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert expected_message in response.text


def test_ids_round_trip_unchanged(tmp_path):
    events = build_event_table(
        {user: ["sku-9", "007", "0", "7"][:: 1 if user == "10" else -1] for user in ("10", "20")}
    )
    with serve_in_process(distrec.train("pairs", events, out=tmp_path / "run", quiet=True).path) as client:
        assert post_recommend(client, user_id=10, exclude_seen=False) == post_recommend(
            client, user_id="10", exclude_seen=False
        )
        assert not post_recommend(client, user_id=10)["cold"]
        assert post_recommend(client, user_id=0)["cold"]
        assert set(get_item_ids(client, history=[7])) == {"sku-9", "007", "0"}
        assert "predicts no ratings" in client.post("/v1/predict", json={"user_id": 10, "item_id": 7}).text


def test_ratings(tmp_path):
    events = pa.concat_tables(
        RatingSimulator(SimulationConfig(user_count=60, item_count=30, rating_count=800, text=False)).generate_events()
    )
    run = distrec.train("tmf", events, out=tmp_path / "run", epochs=1, quiet=True)
    pairs = [*events[:2].select(["user_id", "item_id"]).to_pylist(), {"user_id": "new", "item_id": "new"}]
    expected = distrec.load(run).predict(pa.Table.from_pylist(pairs)).to_pylist()
    with serve_in_process(run.path) as client:
        assert client.post("/v1/predict", json={"pairs": pairs * 400}).json()["predictions"] == expected * 400
        assert client.post("/v1/predict", json=pairs[0] | {"timestamp": 1_600_000_000}).status_code == 200
        assert len(get_item_ids(client, user_id=pairs[0]["user_id"], k=2)) == 2


def test_the_token_is_required_except_for_the_probes(two_version_registry, monkeypatch):
    with serve_in_process(two_version_registry, token="a-token-of-some-length") as client:
        for header in ({}, {"authorization": "Bearer other"}, {"authorization": "Bearer é".encode("latin-1")}):
            assert client.post("/v1/recommend", json={"user_id": "u"}, headers=header).status_code == 401
        assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200, 200, 401]
        client.headers["authorization"] = "Bearer a-token-of-some-length"
        assert post_recommend(client, user_id="stranger")
        metrics = client.get("/metrics").text
        assert 'distrec_requests_total{path="/v1/recommend",status="401"} 3.0' in metrics
        assert "distrec_cold_requests_total 1.0" in metrics
        assert "/v1/predict" in client.get("/openapi.json").json()["paths"]
    monkeypatch.delattr("socket.create_server")
    with pytest.raises(InputError, match="needs a bearer token"):
        create_listener("0.0.0.0", 0, None)


def test_requests_beyond_the_queue_get_503(two_version_registry, monkeypatch):
    release, handle_batch = threading.Event(), ModelHandler.handle_batch

    def handle_after_release(*arguments):
        release.wait()
        return (yield from handle_batch(*arguments))

    monkeypatch.setattr(ModelHandler, "handle_batch", handle_after_release)
    with serve_in_process(two_version_registry, queue=2) as client, ThreadPoolExecutor(8) as pool:
        sent = [pool.submit(client.post, "/v1/recommend", json={"user_id": "u"}) for _ in range(8)]
        wait_until(lambda: sum(each.done() for each in sent) >= 4)
        release.set()
        statuses = [each.result().status_code for each in sent]
    assert set(statuses) == {200, 503}
    assert statuses.count(200) >= 2


def test_availability_is_reloaded_and_an_invalid_file_keeps_the_previous_state(two_version_registry, tmp_path):
    first, second = ITEMS["item_id"][:2].to_pylist()
    (availability_file := tmp_path / "stock.csv").write_text(f"item_id\n{first}\n")
    with serve_in_process(two_version_registry, available=availability_file) as client:
        assert get_item_ids(client, user_id="u") == [first]
        storage.write_bytes(str(availability_file), f"item_id\n{second}\n".encode())
        wait_until(lambda: get_item_ids(client, user_id="u") == [second])
        for content in (f"item_id,in_stock\n{first},0\n{second},0\n", "item_id\n", None):
            availability_file.write_text(content) if content else availability_file.unlink()
            # The first failure may belong to the previous content.
            expected_count = count_load_failures(client, "availability") + 2
            wait_until(lambda count=expected_count: count_load_failures(client, "availability") >= count)
            assert get_item_ids(client, user_id="u") == [second]


def test_a_corrupt_version_is_not_served_and_forget_still_applies(registry):
    with serve_in_process(registry) as client:
        (registry / "versions/v1/model/weights.safetensors").write_bytes(b"damaged")
        ModelRegistry(str(registry)).update_pointer(lambda pointer: pointer.with_current_version("v1"))
        wait_until(lambda: count_load_failures(client, "model"))
        assert not post_recommend(client, user_id=USERS[0])["cold"]
        forgetting.forget_users(ModelRegistry(str(registry)), pa.array(USERS[:1]))
        wait_until(lambda: post_recommend(client, user_id=USERS[0])["cold"])
        assert post_recommend(client, user_id=USERS[1])["model_version"] == "v2"


def test_the_server_can_wait_for_the_first_version(tmp_path):
    with serve_in_process(tmp_path / "registry", wait=True) as client:
        assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert client.post("/v1/recommend", json={"user_id": "u"}).status_code == 503
        run_retrain(tmp_path / "registry", get_events_until(0))
        wait_until(lambda: client.get("/readyz").status_code == 200)


def test_waiting_serves_a_plain_run_too(two_version_registry):
    with serve_in_process(two_version_registry / "versions/v1", wait=True) as client:
        assert get_item_ids(client, user_id=USERS[0])


def test_the_last_run_s_metrics_are_read_once_for_each_change(registry, monkeypatch):
    reads, saved = [], prometheus.load_saved_metrics
    monkeypatch.setattr(prometheus, "load_saved_metrics", lambda directory: reads.append(directory) or saved(directory))
    with serve_in_process(registry) as client:
        wait_until(lambda: "distrec_retrain_verdict" in client.get("/metrics").text)
        time.sleep(0.1)
        storage.write_bytes(str(registry / prometheus.METRICS_FILE), b"distrec_loss 7\n")
        wait_until(lambda: "distrec_loss 7" in client.get("/metrics").text)
    assert len(reads) == 2


def test_ten_thousand_requests_across_a_promotion_and_a_rollback(registry, bucket):
    storage.get_filesystem(bucket).put(str(registry), uri := f"{bucket}/registry", recursive=True)
    with run_server(uri, "--poll=0.05") as (server, port), ThreadPoolExecutor(1) as pool:

        def get_resident_pages():
            return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])

        def get_served_versions(count):
            responses = post_requests(
                port, [{"user_id": USERS[each % len(USERS)]} for each in range(count)], client_count=32
            )
            assert {status for status, _, _ in responses} == {200}
            return {response["model_version"] for _, response, _ in responses}

        assert get_served_versions(1000) == {"v2"}
        before = get_resident_pages()
        for move, version in ((promotion.promote_version, ["v1"]), (promotion.roll_back_version, [])):
            moving = pool.submit(move, ModelRegistry(uri), *version)
            assert get_served_versions(4500) <= {"v1", "v2"}
            moving.result()
            wait_until(lambda: get_served_versions(1) == {ModelRegistry(uri).read_pointer().version})
        assert get_resident_pages() < 1.1 * before
        assert not re.search("/(ray|deepspeed)/", Path(f"/proc/{server.pid}/maps").read_text())
        assert httpx.get(f"http://127.0.0.1:{port}/readyz", headers={"host": "other.example"}).status_code == 400
