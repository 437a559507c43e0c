"""The chart, against a real API server."""

import json
import re
import subprocess
import time

import botocore.session
import pytest
import yaml

from distrec.config.resolve import resolve_config
from distrec.serving.server import SHUTDOWN_TIMEOUT_SECONDS
from tests.deploy.conftest import write_kubeconfig
from tests.deploy.support import CHART, filter_by_kind, find_pod_specs, render_chart, require_tool, run_helm, run_tool

EXAMPLES = sorted(path.stem for path in (CHART / "examples").iterdir())
LONGEST_RELEASE_NAME = "9.recommendations-for-the-shop-in-production-eu-west1"


def apply_dry_run(objects, namespace):
    options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "-n", namespace, "-f", "-")
    return run_tool(
        "kubectl", "apply", "--server-side", "--force-conflicts", *options, input=yaml.dump_all(objects), check=False
    )


def to_pod_manifest(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}


@pytest.mark.parametrize(
    ("example", "release"), [*((each, "recs") for each in EXAMPLES), ("gpu", LONGEST_RELEASE_NAME)]
)
def test_install_upgrade_and_uninstall(namespace, example, release):
    def get_token():
        return run_tool(
            "kubectl",
            "-n",
            namespace,
            "get",
            "secrets",
            "-l=app.kubernetes.io/part-of=distrec",
            "-o=jsonpath={..token}",
        ).stdout

    assert "PodSecurity" not in run_helm("install", release, example, {}, "-n", namespace).stderr
    objects, first = render_chart(example, release, namespace), get_token()
    result = apply_dry_run([*objects, *map(to_pod_manifest, find_pod_specs(objects))], namespace)
    assert result.returncode == 0, result.stderr
    assert (
        "violates PodSecurity"
        in apply_dry_run([to_pod_manifest({"containers": [{"name": "a", "image": "a"}]})], namespace).stderr
    )

    run_helm(
        "upgrade",
        release,
        example,
        {"retrain": {"retries": 5}, "images": {"serving": "example.com/next"}},
        "-n",
        namespace,
    )
    assert '"backoffLimit": 5' in run_tool("kubectl", "-n", namespace, "get", "cronjobs", "-o=json").stdout
    assert get_token() == first != ""
    run_tool("helm", "uninstall", release, "-n", namespace)
    kinds = ",".join({each["kind"] for each in objects})
    assert not run_tool(
        "kubectl", "-n", namespace, "get", kinds, "-l=app.kubernetes.io/part-of=distrec", "-o=name"
    ).stdout


def test_the_longest_names_are_ones_that_kuberay_accepts():
    assert len(LONGEST_RELEASE_NAME) == 53
    model = {"model": "sctd", "events": "s3://a/b", "schedule": "@daily"}
    names = set()
    for release in (LONGEST_RELEASE_NAME, f"{LONGEST_RELEASE_NAME[:-1]}2", "a" * 22):
        objects = render_chart("gpu", release, models={"k" * 16: model}, trainOnce="k" * 16)
        for kind, max_length in (("RayJob", 47), ("RayCluster", 53), ("CronJob", 52), ("Service", 63)):
            for name in (each["metadata"]["name"] for each in filter_by_kind(kind, objects)):
                assert re.fullmatch(rf"[a-z][-a-z0-9]{{0,{max_length - 1}}}", name)
                assert (kind, name) not in names
                names.add((kind, name))


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        *(
            ({"models": {"shop": {"schedule": each}}}, "models.shop.schedule")
            for each in ("nonsense", "0 3 * *", "0 24 * * *", "*/0 * * * *")
        ),
        ({"retrian": {}}, "retrian"),
        ({"ray": {"data": {"replicas": 3}}}, "replicas"),
        ({"models": {"shop": {"model": "x; id"}}}, "model"),
        ({"trainOnce": "other"}, "no model has the key"),
        ({"storage": {"uri": "s3://key:secret@shop"}}, "storage"),
        ({"images": {"training": ""}}, "training"),
    ],
)
def test_bad_values_fail_at_render(values, expected_message):
    result = run_helm("template", "recs", "cpu", values, check=False)
    assert result.returncode
    assert expected_message in result.stderr


def test_ordinary_schedules_pass():
    for schedule in ("*/15 0-6,22 1 JAN-jun mon", "05 03 * * 1-5", "@weekly"):
        [job] = filter_by_kind("CronJob", render_chart(models={"shop": {"schedule": schedule}}))
        assert (job["spec"]["schedule"], job["spec"]["concurrencyPolicy"]) == (schedule, "Forbid")


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_container_has_a_read_only_root_and_gets_secrets_only_by_reference(example):
    objects = render_chart(example)
    for pod in find_pod_specs(objects):
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert not [
                each for each in container.get("env", []) if "value" in each and re.search("KEY|TOKEN", each["name"])
            ]
    clusters = [each["spec"]["rayClusterSpec"] for each in filter_by_kind("RayJob", objects)]
    clusters += [each["spec"] for each in filter_by_kind("RayCluster", objects)]
    assert {each["authOptions"]["mode"] for each in clusters} == {"token"}


def test_the_gpu_example_trains_on_eight_gpus_and_a_retry_finds_its_checkpoints():
    objects = render_chart("gpu")
    files = next(each["data"] for each in filter_by_kind("ConfigMap", objects) if "shop.yaml" in each["data"])
    config = resolve_config("mabsrec", yaml.safe_load(files["shop.yaml"]))
    assert (config.workers, config.device, config.data.window) == (8, "cuda", 180)
    assert (config.data.events, config.registry.uri) == ("s3://shop/events", "s3://shop/distrec/shop/registry")
    assert resolve_config("sctd", yaml.safe_load(files["ratings.yaml"])).registry.lists is None
    groups = filter_by_kind("RayCluster", objects)[0]["spec"]["workerGroupSpecs"]
    gpus = {
        each["groupName"]: next(find_pod_specs(each))["containers"][0]["resources"]["limits"].get("nvidia.com/gpu")
        for each in groups
    }
    assert gpus == {"data": None, "gpu": 4}


def test_the_region_reaches_the_s3_client_and_shared_memory_has_no_limit_unless_given(monkeypatch):
    objects = render_chart(storage={"region": "eu-north-1"}, ray={"data": {"sharedMemory": "5Gi"}})
    head, data = find_pod_specs(filter_by_kind("RayJob", objects)[0]["spec"]["rayClusterSpec"])
    for each in head["containers"][0]["env"]:
        if each.get("value") == "eu-north-1":
            monkeypatch.setenv(each["name"], each["value"])
    assert botocore.session.Session().get_config_variable("region") == "eu-north-1"
    assert [pod["volumes"][-1]["emptyDir"] for pod in (head, data)] == [
        {"medium": "Memory"},
        {"medium": "Memory", "sizeLimit": "5Gi"},
    ]


def test_the_server_s_grace_period_covers_its_drain_and_shutdown():
    [pod] = find_pod_specs(filter_by_kind("Deployment", render_chart(server={"drainSeconds": 60})))
    assert "--drain=60" in pod["containers"][0]["args"]
    assert pod["terminationGracePeriodSeconds"] > 60 + SHUTDOWN_TIMEOUT_SECONDS


def test_the_alerts_are_scoped_to_the_release():
    [rules] = filter_by_kind("PrometheusRule", render_chart())
    for rule in rules["spec"]["groups"][0]["rules"]:
        assert re.search('{namespace="shop", job=~"recs-(server|ray)"', rule["expr"]), rule


def test_the_schedule_s_steps_with_its_own_account(api_port, namespace, tmp_path):
    run_helm("install", "recs", "cpu", {}, "-n", namespace)
    objects, name = render_chart("cpu", "recs", namespace), "recs-shop-retrain"
    [pod] = find_pod_specs(filter_by_kind("CronJob", objects))
    (tmp_path / "rayjob.yaml").write_text(
        run_tool("kubectl", "-n", namespace, "get", "configmap", name, r"-o=jsonpath={.data.rayjob\.yaml}").stdout
    )
    token = run_tool("kubectl", "-n", namespace, "create", "token", pod["serviceAccountName"]).stdout.strip()
    account = {"HOME": str(tmp_path), "KUBECONFIG": write_kubeconfig(tmp_path / "account", api_port, token)}

    def run_cron_steps(outcome):
        for step in pod["initContainers"] + pod["containers"]:
            arguments = [each.replace("/etc/distrec", str(tmp_path)) for each in step["args"]]
            with subprocess.Popen([require_tool(*step["command"]), *arguments], env=account) as process:
                if step["name"] == "wait":
                    time.sleep(1)
                    assert process.poll() is None
                    # What KubeRay writes when a job ends.
                    status = json.dumps({"status": {"jobStatus": outcome, "endTime": "2024-01-01T00:00:00Z"}})
                    run_tool(
                        "kubectl",
                        "-n",
                        namespace,
                        "patch",
                        "rayjob",
                        name,
                        "--subresource=status",
                        "--type=merge",
                        "-p",
                        status,
                    )
            if process.returncode:
                return step["name"]

    assert [run_cron_steps("FAILED"), run_cron_steps("SUCCEEDED")] == ["succeeded", None]
    for forbidden in (["get", "secrets"], ["get", "rayjobs"], ["delete", "rayjob", "another"]):
        assert "Forbidden" in run_tool("kubectl", "-n", namespace, *forbidden, env=account, check=False).stderr
