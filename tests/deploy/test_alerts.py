"""Each alert, firing and inactive, under Prometheus's own rule tester."""

import pytest
import yaml

from tests.conftest import ROOT
from tests.deploy.support import CHART, run_tool

RULES = {
    rule["alert"]: rule for rule in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
}
MINUTES = 80 * 60
CURRENT_TIME, FAST_COUNTER = f"0+60x{MINUTES}", f"0+600x{MINUTES}"
ZEROS, ONES = f"0x{MINUTES}", f"1x{MINUTES}"


def format_server_series(name, labels=""):
    return f'distrec_{name}{{job="distrec-server", model="shop", {labels}}}'


def build_latency_series(*counts):
    return {
        format_server_series("request_seconds_bucket", f'le="{le}"'): each
        for le, each in zip((0.25, 1, "+Inf"), counts, strict=True)
    }


def build_request_series(failing):
    return {
        format_server_series("requests_total", 'status="200"'): FAST_COUNTER,
        format_server_series("requests_total", 'status="503"'): failing,
    }


def build_verdict_series(name):
    return {format_server_series("retrain_verdict", f'verdict="{name}"'): ONES}


def build_single_series_case(series, firing, inactive):
    return {series: firing}, {series: inactive}


# For each alert, series that trigger it, and series that do not.
CASES = {
    "DistrecRetrainOverdue": build_single_series_case(
        format_server_series("retrain_success_timestamp_seconds"), ZEROS, CURRENT_TIME
    ),
    "DistrecRetrainFailed": (build_verdict_series("failed"), build_verdict_series("refused")),
    "DistrecDataStale": build_single_series_case(
        format_server_series("newest_event_timestamp_seconds"), ZEROS, CURRENT_TIME
    ),
    "DistrecTrainingStalled": (
        {'distrec_progress_timestamp_seconds{job="distrec-ray", model="shop"}': ZEROS},
        {
            format_server_series("progress_timestamp_seconds"): ZEROS,
            'distrec_progress_timestamp_seconds{job="distrec-ray"}': CURRENT_TIME,
        },
    ),
    "DistrecPromotionRefused": (build_verdict_series("refused"), build_verdict_series("passed")),
    "DistrecPromotionHeld": build_single_series_case(
        format_server_series("promotion_held"), ONES, f"0x{MINUTES - 60} 1x60"
    ),
    "DistrecLoadFailing": build_single_series_case(format_server_series("load_failures_total"), CURRENT_TIME, ONES),
    "DistrecErrors": (build_request_series(CURRENT_TIME), build_request_series(f"0+1x{MINUTES}")),
    "DistrecLatency": (
        build_latency_series(CURRENT_TIME, FAST_COUNTER, FAST_COUNTER),
        build_latency_series(FAST_COUNTER, FAST_COUNTER, FAST_COUNTER),
    ),
}
FAILED_JOB_SERIES = 'kube_job_failed{job_name="distrec-shop-retrain-1", condition="true"}'


@pytest.mark.parametrize(
    ("alert", "firing", "inactive", "labels"),
    [
        *((alert, *CASES[alert], {"model": "shop"}) for alert in RULES),
        (
            "DistrecRetrainFailed",
            *build_single_series_case(FAILED_JOB_SERIES, ONES, ZEROS),
            {"job_name": "distrec-shop-retrain-1"},
        ),
    ],
)
def test_each_alert_fires_only_on_its_condition(alert, firing, inactive, labels, tmp_path):
    def build_case(series, alerts):
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        expected = {"eval_time": f"{MINUTES}m", "alertname": alert, "exp_alerts": alerts}
        return {"interval": "1m", "input_series": inputs, "alert_rule_test": [expected]}

    fired = {"exp_labels": RULES[alert]["labels"] | labels, "exp_annotations": RULES[alert]["annotations"]}
    tests = {"rule_files": [str(ROOT / "infra/prometheus/alerts.yaml")], "evaluation_interval": "10m"}
    (tmp_path / "test.yaml").write_text(
        yaml.dump(tests | {"tests": [build_case(firing, [fired]), build_case(inactive, [])]})
    )
    assert "SUCCESS" in run_tool("promtool", "test", "rules", tmp_path / "test.yaml").stdout


def test_each_alert_is_documented():
    guide = (ROOT / "docs/kubernetes.md").read_text()
    assert not [alert for alert in RULES if f"`{alert}`" not in guide]
