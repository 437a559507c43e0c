"""`compare` and `tune`."""

import json

import numpy as np
import pytest

from distrec.config import search_space, variants
from distrec.config.resolve import resolve_config
from distrec.evaluation.intervals import compute_paired_interval
from tests.cli.support import FAST_OPTIONS


def test_an_interval_has_the_usual_width_and_resamples_users_whole():
    differences = np.random.default_rng(0).normal(0.5, 1, 400)
    interval = compute_paired_interval(differences, np.arange(400))
    assert interval.mean == pytest.approx(differences.mean())
    assert interval.high - interval.low == pytest.approx(2 * 1.96 / 20, rel=0.1)
    repeated = compute_paired_interval(np.repeat(differences, 9), np.repeat(np.arange(400), 9))
    assert (repeated.low, repeated.high) == pytest.approx((interval.low, interval.high))


def test_every_ablation_is_a_valid_change_of_settings():
    for model in ("mabsrec", "sctd"):
        entries = variants.expand_variants([model], ablations=True)
        assert (
            len({resolve_config(name, None, changes) for name, changes in map(variants.parse_variant, entries)})
            == len(entries)
            > 2
        )


def test_compare_compares_models_with_the_first_and_reuses_finished_runs(cli, data, tmp_path):
    arguments = ["compare", "mabsrec", "mabsrec:no-ranker", "popular", *data, *FAST_OPTIONS, "--seeds", 2]
    result = cli(*arguments, "--out", tmp_path / "a")
    assert result.code == 0
    assert result.err.count("Epoch 1: loss") == 2
    assert "Run 6 of 6: popular, seed 1" in result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["model", *arguments[1:4], "Report:"]
    first, without_reranker, popular = json.loads((tmp_path / "a/metrics.json").read_text())["entries"]
    assert first["by_seed"][0] != first["by_seed"][1]
    assert first["test"]["ndcg@10"] == pytest.approx(np.mean(first["by_seed"]))
    for other in (without_reranker, popular):
        difference = other["difference"]
        assert difference["mean"] == pytest.approx(other["test"]["ndcg@10"] - first["test"]["ndcg@10"])
        assert difference["low"] < difference["mean"] < difference["high"] < 0
    assert "mabsrec:no-ranker" in (tmp_path / "a/report.html").read_text()

    again = cli(*arguments, "--out", tmp_path / "b")
    assert "Epoch" not in again.err
    assert again.out.splitlines()[:-1] == result.out.splitlines()[:-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "mabsrec", "sctd"], "sctd is not a next-item model"),
        (["compare", "mabsrec:no-graph"], "unknown ablation 'no-graph'"),
        (["compare", "mabsrec", "mabsrec:split.by=time"], "split.by must be the same in every run"),
        (["tune", "mabsrec", "--space", "network.dropout=0.5..2"], "network.dropout=2.0"),
        (["tune", "mabsrec", "--space", "network.blocks=3..1"], "two integers with LOW < HIGH"),
        (["tune", "mabsrec", "--space", "network.blokcs=1,2"], "Did you mean 'network.blocks'?"),
    ],
)
def test_bad_entries_and_ranges_are_refused_before_any_work(cli, data, tmp_path, arguments, message):
    result = cli(*arguments, *data, "--out", tmp_path / "out")
    assert result.code == 2
    assert message in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", ["mabsrec", "sctd"])
def test_the_default_search_spaces_are_valid_and_leave_fixed_settings_alone(model):
    first, *others = default_space = search_space.parse_search_space(model, [], {})
    assert len({resolve_config(model, None, end) for end in search_space.list_boundary_settings(default_space)}) > len(
        default_space
    )
    assert list(search_space.parse_search_space(model, [], {first: 1})) == others


@pytest.mark.ray
def test_tune_resumes_and_writes_a_config_that_train_takes(cli, ray_cluster, data, tmp_path):
    arguments = [
        "tune",
        "sasrec",
        *data,
        *FAST_OPTIONS,
        "--set",
        "optimiser.learning_rate=1e-5",
        "--out",
        tmp_path / "search",
    ]
    searched = ["--space", "optimiser.learning_rate=0.003..0.03", "--space", "network.width=16,24"]

    def run_trials(count):
        result = cli(*arguments, *searched, "--trials", count)
        assert result.code == 0, result.err
        return json.loads((tmp_path / "search/trials.json").read_text())["trials"]

    early, late = run_trials(2), run_trials(4)
    assert late[:2] == early
    assert len({trial["value"] for trial in late}) == 4
    assert cli("train", "sasrec", "--config", tmp_path / "search/best.yaml", "--out", tmp_path / "run").code == 0
    validation = json.loads((tmp_path / "run/metrics.json").read_text())["validation"]["ndcg@10"]
    assert late[0]["value"] < validation == pytest.approx(max(trial["value"] for trial in late), rel=0.02)
    assert "a search of other data or settings" in cli(*arguments, "--space", "network.blocks=1..2").err
