"""The HTML pages for a run and for a comparison."""

from collections.abc import Sequence

import jinja2

from distrec.reporting import charts, sections
from distrec.reporting.sections import ReportSection
from distrec.reporting.tables import Metrics, format_comparison_rows, format_task_name

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("distrec.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_run_page(metrics: Metrics, examples: Sequence[ReportSection] = ()) -> str:
    title = f"{metrics['model']}{', on generated demo data' if metrics['demo'] else ''}"
    return _render_page(title, metrics, [*sections.build_run_sections(metrics), *examples])


def render_comparison_page(metrics: Metrics) -> str:
    split, entries = metrics["part"], metrics["entries"]
    text = (
        f"On the {split} split; the mean of {metrics['seeds']} seed{'s' * (metrics['seeds'] > 1)}. Intervals resample "
        "users, and compare two models on the same ones. One that includes 0 leaves open which is better."
    )
    page_sections = [ReportSection("Accuracy", text, [format_comparison_rows(metrics)])]
    split_metrics = {entry["name"]: entry[split] for entry in entries}
    if "popularity_deciles" in entries[0][split]:
        page_sections.append(
            ReportSection(
                "Who and what",
                "",
                charts=[
                    sections.build_history_length_chart(split_metrics),
                    sections.build_popularity_chart(split_metrics),
                ],
            )
        )
    if curves := sections.build_learning_curves(
        {entry["name"]: entry["training"] for entry in entries}, metrics["headline"]
    ):
        page_sections.append(ReportSection("Training", "The first seed.", charts=curves))
    return _render_page("Comparison", metrics, page_sections)


def _render_page(title: str, metrics: Metrics, page_sections: list[ReportSection]) -> str:
    data = metrics["data"]
    counts = [f"{data[name]:,} {name}" for name in ("events", "users", "items") if name in data]
    summary = f"{', '.join(counts)}. Protocol: {metrics['protocol']}."
    if metrics.get("task"):
        summary += f" Task: {format_task_name(metrics['task'])}."
    return _TEMPLATES.get_template("page.html").render(
        title=title, summary=summary, sections=page_sections, frame=charts
    )
