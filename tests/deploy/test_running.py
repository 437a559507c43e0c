"""Run the commands of the rendered manifests, and `make stack`."""

import base64
import json
import os
import re
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from distrec.core import storage
from infra import services
from tests.conftest import ROOT
from tests.deploy.support import CHART, filter_by_kind, find_pod_specs, render_chart, require_tool
from tests.next_item.support import SMALL_MODEL_SETTINGS
from tests.operations.support import ITEMS, get_events_until
from tests.polling import wait_until

pytestmark = pytest.mark.ray


def resolve_container_environment(container, secrets, directory):
    def resolve_value(entry):
        reference = entry.get("valueFrom", {}).get("secretKeyRef")
        return secrets[reference["name"]][reference["key"]] if reference else entry["value"]

    return {entry["name"]: resolve_value(entry).replace("/etc/distrec", str(directory)) for entry in container["env"]}


def test_two_scheduled_runs_are_served_and_scraped(submit, bucket, tmp_path):
    require_tool("prometheus")
    job_port, server_port, prometheus_port = (services.find_free_port() for _ in range(3))
    # The network is still learning after its two epochs, so without the ranker the second version is clearly better.
    settings = SMALL_MODEL_SETTINGS | {"rerank": False, "monitoring": {"host": "127.0.0.1", "port": job_port}}
    model = {"events": f"{bucket}/events", "items": f"{bucket}/items.parquet", "config": settings}
    objects = render_chart(
        storage={"uri": f"{bucket}/distrec", "endpoint": os.environ["AWS_ENDPOINT_URL"]},
        server={"drainSeconds": 0},
        models={"shop": model},
    )
    for name, text in (pair for each in filter_by_kind("ConfigMap", objects) for pair in each["data"].items()):
        (tmp_path / name).write_text(text)
    token = base64.b64decode(filter_by_kind("Secret", objects)[0]["data"]["token"]).decode()
    secrets = {"s3-credentials": os.environ, "recs-token": {"token": token}}
    [job], url = filter_by_kind("RayJob", objects), f"http://127.0.0.1:{server_port}"
    head, server, hook = (
        next(find_pod_specs(each))["containers"][0]
        for each in (
            job["spec"]["rayClusterSpec"]["headGroupSpec"],
            *(filter_by_kind(kind, objects) for kind in ("Deployment", "Pod")),
        )
    )
    on_loopback = {"--host=0.0.0.0": "--host=127.0.0.1", "--port=8000": f"--port={server_port}"}
    serve = [sys.executable, "-m", *server["command"], *(on_loopback.get(each, each) for each in server["args"])]

    def run_helm_test():
        command = [sys.executable, *hook["command"][1:-1], url]
        return subprocess.run(
            command, env=resolve_container_environment(hook, secrets, tmp_path), capture_output=True, text=True
        ).stdout

    def query_prometheus(expression):
        now = time.time()
        parameters = {"query": expression, "start": now - 900, "end": now, "step": 2}
        return httpx.get(f"http://127.0.0.1:{prometheus_port}/api/v1/query_range", params=parameters).json()["data"][
            "result"
        ]

    storage.write_table(f"{bucket}/items.parquet", ITEMS)
    with (
        services.run_process(
            serve,
            resolve_container_environment(server, secrets, tmp_path),
            tmp_path / "log",
            lambda: services.is_responding(f"{url}/healthz"),
        ),
        services.run_prometheus(prometheus_port, tmp_path, token, server_port, job_port),
    ):
        for night in range(2):
            storage.write_table(f"{bucket}/events/log.parquet", get_events_until(night))
            output = submit(
                *job["spec"]["entrypoint"].split()[1:], variables=resolve_container_environment(head, secrets, tmp_path)
            )
            assert f"v{night + 1} is promoted" in output
            wait_until(lambda night=night: run_helm_test() == f"v{night + 1} listed 10 items\n")
        assert storage.read_json(f"{bucket}/distrec/shop/lists/v2/_SUCCESS")["users"] == len(
            get_events_until(1)["user_id"].unique()
        )

        panels = json.loads((ROOT / "infra/grafana/dashboard.json").read_text())["panels"]
        for expression in (panel["targets"][0]["expr"].replace("$model", "trial") for panel in panels):
            wait_until(lambda expression=expression: query_prometheus(expression))
        for name in set(re.findall(r"(\w+)\{", (CHART / "files/alerts.yaml").read_text())) - {"kube_job_failed"}:
            assert query_prometheus(name), name
        assert {each["metric"]["worker"] for each in query_prometheus('distrec_step_seconds{job="distrec-ray"}')} == {
            "0",
            "1",
        }
        assert not re.search(
            "user-|sku-",
            json.dumps(query_prometheus('{__name__="distrec_stage_seconds"}'))
            + httpx.get(f"{url}/metrics", headers={"authorization": f"Bearer {token}"}).text,
        )


def test_the_stack_starts_and_stops_only_its_own_processes(tmp_path):
    require_tool("prometheus")
    ports = {name: services.find_free_port() for name in ("s3", "prometheus", "server", "job")}
    options = [f"--home={tmp_path}", *(f"--{name}-port={port}" for name, port in ports.items())]
    other_processes = psutil.Process().children()
    with subprocess.Popen(
        [sys.executable, "-m", "infra.stack", *options], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as stack:
        try:
            assert any("Ctrl-C" in line for line in stack.stdout)
            stack_processes = psutil.Process(stack.pid).children(recursive=True)
            assert {"minio", "prometheus", "raylet"} <= {each.name() for each in stack_processes}
            assert httpx.get(f"http://127.0.0.1:{ports['server']}/metrics").status_code == 401
        finally:
            stack.terminate()
    assert stack.returncode == 0
    assert not [
        each for each in psutil.wait_procs(stack_processes, timeout=15)[1] if each.status() != psutil.STATUS_ZOMBIE
    ]
    assert all(each.is_running() for each in other_processes)
