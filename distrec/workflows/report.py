"""Regenerate the report of a run or a comparison, optionally with some users' recommendations."""

from typing import TYPE_CHECKING

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.schema.columns import ITEM, SCORE, TITLE
from distrec.reporting.pages import render_comparison_page, render_run_page
from distrec.reporting.sections import ReportSection
from distrec.workflows import output_files, run_directory

if TYPE_CHECKING:
    from distrec.inference.recommender import Recommender

MAX_HISTORY_ROWS = 20


def write_report(run: str, users: list[str], out: str | None) -> str:
    """Write the report of `run` to `out`, by default in the run's directory, and return its URI."""
    run = storage.resolve_uri(run)
    source = storage.join(run, run_directory.METRICS_JSON_FILE)
    if not storage.exists(source):
        raise InputError(
            f"{run}: no {run_directory.METRICS_JSON_FILE} here; expected the output of `distrec train` or `compare`. "
            f"A registry has a {run_directory.REPORT_FILE} in the directory of each of its versions"
        )
    if out is not None and not out.lower().endswith((".html", ".htm")):
        raise InputError(f"{out}: a report's name ends in .html")
    if users and out is None:
        raise InputError("a report that names users is kept apart from the run's own: pass --out FILE.html")
    examples = []
    if users:
        from distrec.tasks.loading import load_recommender

        model = load_recommender(run)
        examples = [_build_user_section(model, user) for user in users]
    try:
        metrics = storage.read_json(source)
        page = render_comparison_page(metrics) if "entries" in metrics else render_run_page(metrics, examples)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source}: not the metrics that distrec wrote ({type(error).__name__}: {error})") from None
    target = storage.resolve_uri(out) if out else storage.join(run, run_directory.REPORT_FILE)
    output_files.check_replaceable(target, output_files.is_report)
    storage.write_bytes(target, page.encode())
    return target


def _build_user_section(model: Recommender, user: str) -> ReportSection:
    history = model.with_titles(model.history(user)).to_pylist()[-MAX_HISTORY_ROWS:]
    recommendations = model.with_titles(model.recommend(user)).to_pylist()
    tables = [
        [{"latest items": row[ITEM], "title": row.get(TITLE) or ""} for row in history],
        [
            {"recommended": row[ITEM], "title": row.get(TITLE) or "", "score": f"{row[SCORE]:.3f}"}
            for row in recommendations
        ],
    ]
    return ReportSection(f"User {user}", "" if history else "Nothing is known of this user.", tables)
