"""The sections of a run's report. A builder yields nothing if the metrics lack its keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from distrec.reporting.charts import Chart, build_chart
from distrec.reporting.tables import (
    SUMMARY_METRICS,
    Metrics,
    TableRow,
    format_bias_metrics,
    format_metrics,
    format_task_name,
    get_scored_split,
)

SUBSET_LABELS = {
    "new": "items new to the user",
    "repeat": "items that the user had before",
    "same_time": "at the same time as the event before",
    "later": "later than the event before",
    "head": "the most popular 20% of items",
    "tail": "the other 80% of items",
}
# A bucket with fewer targets is omitted: its mean is noisy and would dominate the y axis.
MIN_TARGETS = 20


@dataclass(frozen=True)
class ReportSection:
    title: str
    text: str
    tables: list[list[TableRow]] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)


def build_run_sections(metrics: Metrics) -> list[ReportSection]:
    split = get_scored_split(metrics)
    builders = (
        _build_accuracy_section,
        _build_subsets_section,
        _build_popularity_section,
        _build_views_section,
        _build_reviews_section,
        _build_propensities_section,
        _build_training_section,
    )
    return [section for build in builders for section in build(metrics, split)]


def build_learning_curves(trainings: dict[str, Metrics], primary_metric: str) -> list[Chart]:
    sequences = {name: training["history"] for name, training in trainings.items() if training["history"]}
    if not sequences:
        return []
    epochs = range(1, max(map(len, sequences.values())) + 1)
    titles = {primary_metric: f"Validation {primary_metric}", "loss": "Training loss", "seconds": "Seconds per epoch"}
    return [
        build_chart(
            title,
            "epoch",
            epochs,
            {name: [epoch.get(key) for epoch in history] for name, history in sequences.items()},
            bars=key == "seconds" and len(sequences) == 1,
        )
        for key, title in titles.items()
        if any(key in history[0] for history in sequences.values())
    ]


def build_popularity_chart(split_metrics: dict[str, Metrics]) -> Chart:
    deciles = {name: split["popularity_deciles"] for name, split in split_metrics.items()}
    series = {name: each["recommended"] for name, each in deciles.items()}
    series["taken by users"] = next(iter(deciles.values()))["taken"]
    axis = "tenth of the catalogue, from least to most popular"
    return build_chart("Share of items, by popularity", axis, range(1, 11), series, bars=len(split_metrics) == 1)


def build_history_length_chart(split_metrics: dict[str, Metrics]) -> Chart:
    sizes = {
        label: group["targets"] for label, group in next(iter(split_metrics.values()))["by_history_length"].items()
    }
    labels = [label for label, size in sizes.items() if size >= min(MIN_TARGETS, max(sizes.values()))]
    series = {
        name: [split["by_history_length"][label]["ndcg@10"] for label in labels]
        for name, split in split_metrics.items()
    }
    return build_chart(
        "ndcg@10 by history length", "events before the target", labels, series, bars=len(split_metrics) <= 2
    )


def _get_variant_metrics(metrics: Metrics, split: str) -> dict[str, Metrics]:
    without_reranker = metrics.get("without_ranker")
    return {metrics["model"]: metrics[split]} | (
        {"without the ranker": without_reranker[split]} if without_reranker else {}
    )


def _build_accuracy_section(metrics: Metrics, split: str) -> Iterator[ReportSection]:
    baseline = metrics["baseline"]
    split_metrics = _get_variant_metrics(metrics, split) | {f"{baseline['name']} (baseline)": baseline[split]}
    text = f"On the {split} split, before any refit."
    if "exclude_seen" in metrics:
        seen = "left out of" if metrics["exclude_seen"] else "kept in"
        text += f" Each target is ranked among all items, and a user's own items are {seen} their list."
    if "ranker" in metrics and not metrics["ranker"]["used"]:
        text += " The ranker is not used, as it was not shown to help on validation."
    if fallback := metrics.get("fallback"):
        text += f" The saved model recommends by the baseline {fallback['name']}, which was better on validation."
        split_metrics[f"{metrics['model']} without that fallback"] = fallback[split]
    yield ReportSection(
        "Accuracy", text, [[{"model": name, **format_metrics(each)} for name, each in split_metrics.items()]]
    )
    if baselines := metrics.get("baselines"):
        rows = [{"baseline": name, **format_metrics(each[split], SUMMARY_METRICS)} for name, each in baselines.items()]
        text = f"On the {split} split, or a sample of it in a large log. The best one is shown above."
        yield ReportSection("Simple baselines", text, [rows])


def _build_subsets_section(metrics: Metrics, split: str) -> Iterator[ReportSection]:
    if "by_history_length" in metrics[split]:
        subsets = metrics[split]["subsets"]
        groups = {label: subsets[name] for name, label in SUBSET_LABELS.items() if name in subsets}
        groups |= {f"of type {name!r}": group for name, group in metrics[split].get("by_event_type", {}).items()}
        groups |= {f"task: {format_task_name(name)}": group for name, group in metrics[split].get("tasks", {}).items()}
        rows = [
            {"targets": label, "count": f"{group['targets']:,}", **format_metrics(group, SUMMARY_METRICS)}
            for label, group in groups.items()
        ]
        text = "Hits on repeated items, or within one basket, are easier than the rest and often worth less."
        yield ReportSection(
            "Where the hits are", text, [rows], [build_history_length_chart(_get_variant_metrics(metrics, split))]
        )


def _build_popularity_section(metrics: Metrics, split: str) -> Iterator[ReportSection]:
    if "popularity_deciles" in metrics[split]:
        bias_rows = [
            {"model": name, **format_bias_metrics(each)} for name, each in _get_variant_metrics(metrics, split).items()
        ]
        most_recommended = [
            {"most recommended": item["item_id"], "title": item.get("title") or "", "lists": f"{item['share']:.1%}"}
            for item in metrics["most_listed"]
        ]
        text = (
            "Coverage is the share of the catalogue in some top 10, and Gini is 0 when all items are listed equally "
            "often. The distance is 0 when recommendations are as popular as what users took, and at most 1."
        )
        yield ReportSection(
            "Popularity bias",
            text,
            [bias_rows, most_recommended],
            [build_popularity_chart({"recommended": metrics[split]})],
        )


def _build_views_section(metrics: Metrics, _split: str) -> Iterator[ReportSection]:
    if views := metrics.get("views"):
        charts = [
            build_chart(title, "view", list(views), {title: [view[key] for view in views.values()]}, bars=True)
            for key, title in (("events", "Share of events"), ("weight", "Mean fusion weight"))
        ]
        text = "Each event is in the whole view and in one bias view. A weight is from 0 to 1."
        yield ReportSection("Views", text, charts=charts)


def _build_reviews_section(metrics: Metrics, _split: str) -> Iterator[ReportSection]:
    if sentiment := metrics.get("sentiment"):
        by_rating = sentiment["by_rating"]
        names = {"q3": "upper quartile", "mean": "mean", "q1": "lower quartile"}
        series = {label: [row[key] for row in by_rating] for key, label in names.items()}
        scores = build_chart("Sentiment against stars", "rating", [f"{row['rating']:g}" for row in by_rating], series)
        text = (
            "Each review is scored by a network that has not seen its user. Fill is the weight of a review without a "
            "rating, and epsilon the score's share in a rating. A review is dropped if its score is mu from its "
            "rating, and a user with a share iota of their reviews; dropped.parquet lists them."
        )
        yield ReportSection("Reviews", text, [_format_settings(metrics["combination"])], [scores] if by_rating else [])


def _build_propensities_section(metrics: Metrics, _split: str) -> Iterator[ReportSection]:
    if propensity := metrics.get("propensity"):
        ages = propensity.get("by_age") or []
        # A label such as "1 to 3 years" is too wide for its bar.
        words = [age["label"].split() for age in ages]
        charts = [
            build_chart(
                title,
                f"item's age, from so many {words[0][-1]}",
                [each[0] for each in words],
                {title: [age[key] for age in ages]},
                bars=True,
            )
            for key, title in (("propensity", "Mean propensity"), ("ratings", "Ratings"))
            if ages
        ]
        text = (
            "A propensity is the chance that a rating is observed, and a calibration near 1 is sound. A rating's "
            "weight is 1/propensity to the power of the strength, so at 0 all count alike."
        )
        yield ReportSection("Propensities", text, [_format_settings(propensity)], charts)


def _build_training_section(metrics: Metrics, split: str) -> Iterator[ReportSection]:
    training = metrics["training"]
    if charts := build_learning_curves({metrics["model"]: training}, "mse" if "mse" in metrics[split] else "ndcg@10"):
        yield ReportSection("Training", f"The weights are those of epoch {training['best_epoch']}.", charts=charts)


def _format_settings(values: Metrics) -> list[TableRow]:
    def format_value(value: object) -> str:
        match value:
            case None | bool():
                return "on" if value else "off"
            case int() | float():
                return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return str(value)

    return [
        {
            name.replace("_", " "): format_value(value)
            for name, value in values.items()
            if not isinstance(value, list | dict)
        }
    ]
