"""The report, in a real browser."""

import html
import os
import re
import shutil
import subprocess
from pathlib import Path

from distrec.reporting.charts import build_chart
from distrec.reporting.sections import build_history_length_chart
from tests.cli.conftest import HOSTILE_TITLE
from tests.conftest import skip_outside_ci

OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


def render_page(page, profile):
    """The page's DOM after its scripts, if it had any, have run."""
    browser = shutil.which("chromium") or skip_outside_ci("chromium is not installed")
    options = ["--headless", "--disable-gpu", *OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    return subprocess.run(
        [browser, *options, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout


def test_the_report_stands_alone_keeps_titles_as_text_and_names_no_user(run, tmp_path):
    page = render_page(Path(run, "report.html"), tmp_path)
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Accuracy",
        "Simple baselines",
        "Where the hits are",
        "Popularity bias",
        "Views",
        "Training",
    ]
    assert "pairs (baseline)" in page and "without the ranker" in page
    assert page.count("<svg") == 7
    assert HOSTILE_TITLE in html.unescape(page)
    assert not re.search(r"<(script|img|link|iframe)|https?:", page)
    assert "user-" not in page + Path(run, "metrics.json").read_text()


def test_an_axis_never_repeats_a_label():
    for values in ([0.74881, 0.74879], [3, 3], [0, 0], [10.0001, 10.0002], [120_000, 2_400_000]):
        labels = [label for _, label in build_chart("", "", [1, 2], {"": values}).y_ticks]
        assert len(set(labels)) == len(labels) > 1


def test_a_handful_of_targets_gets_no_bar_beside_larger_groups():
    def get_labels(*sizes):
        groups = {str(size): {"targets": size, "ndcg@10": 0.5} for size in sizes}
        return [label for _, label in build_history_length_chart({"a": {"by_history_length": groups}}).x_ticks]

    assert get_labels(1, 20, 300) == ["20", "300"]
    assert get_labels(1, 5) == ["5"]


def test_users_are_added_on_request_to_another_file(cli, run, tmp_path):
    before = Path(run, "report.html").read_text()
    assert cli("report", run).code == 0
    assert cli("report", run, "--user", "user-3").code == 2
    assert cli("report", run, "--user", "user-3", "--user", "<b>", "--out", tmp_path / "users.html").code == 0
    page = (tmp_path / "users.html").read_text()
    assert "User user-3" in page and "User &lt;b&gt;" in page and "<script" not in page
    assert Path(run, "report.html").read_text() == before
    assert "no metrics.json here" in cli("report", tmp_path).err
