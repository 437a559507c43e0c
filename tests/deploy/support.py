"""Helpers to run Helm and inspect the rendered manifests."""

import json
import subprocess

import yaml

from infra import services
from tests.conftest import ROOT, skip_outside_ci

CHART = ROOT / "helm/distrec"


def require_tool(name):
    return services.find_program(name) or skip_outside_ci(f"{name} is not installed; .ci/run shows where it comes from")


def run_tool(name, *arguments, check=True, **options):
    result = subprocess.run([require_tool(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def run_helm(verb, release, example, values, *options, check=True):
    files = ("--values", CHART / f"examples/{example}.yaml", "--values", "-")
    return run_tool("helm", verb, release, CHART, *files, *options, input=json.dumps(values), check=check)


def render_chart(example="cpu", release="recs", namespace="shop", **values):
    """Return every rendered object, including the RayJobs that the CronJobs create."""
    objects = list(
        filter(None, yaml.safe_load_all(run_helm("template", release, example, values, "-n", namespace).stdout))
    )
    scheduled = [each["data"].get("rayjob.yaml") for each in filter_by_kind("ConfigMap", objects)]
    return objects + list(map(yaml.safe_load, filter(None, scheduled)))


def filter_by_kind(kind, objects):
    return [each for each in objects if each["kind"] == kind]


def find_pod_specs(value):
    """Yield every pod spec in `value`, at any depth."""
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from find_pod_specs(child)
