"""Metrics formatted as table rows, for HTML and for the terminal."""

from typing import Any

Metrics = dict[str, Any]
TableRow = dict[str, str]

ACCURACY_METRICS = (
    "recall@1",
    "recall@5",
    "recall@10",
    "recall@20",
    "ndcg@5",
    "ndcg@10",
    "ndcg@20",
    "mse",
    "rmse",
    "mae",
)
SUMMARY_METRICS = ("recall@10", "ndcg@10", "mse", "rmse", "mae")
BIAS_METRIC_LABELS = {"coverage@10": "coverage", "gini@10": "Gini", "popularity_distance@10": "popularity distance"}


def format_metrics(split_metrics: Metrics, names: tuple[str, ...] = ACCURACY_METRICS) -> TableRow:
    return {name: f"{split_metrics[name]:.4f}" for name in names if name in split_metrics}


def get_scored_split(metrics: Metrics) -> str:
    return "test" if metrics.get("test") else "validation"


def format_task_name(task: str) -> str:
    return task.replace("-", " ")


def format_summary_lines(metrics: Metrics) -> list[str]:
    """One line of summary metrics per split, for the baseline and per secondary task. The last split names its task."""
    split, baseline = get_scored_split(metrics), metrics["baseline"]
    split_metrics = {name: metrics[name] for name in ("validation", split)}
    split_metrics[f"{split}, {baseline['name']} (baseline)"] = baseline[split]
    for task, task_metrics in metrics[split].get("tasks", {}).items():
        split_metrics[f"{split}, {format_task_name(task)}"] = task_metrics
    lines = {
        name: f"{name}: " + ", ".join(map(" ".join, format_metrics(each, SUMMARY_METRICS).items()))
        for name, each in split_metrics.items()
    }
    if "task" in metrics:
        lines[split] += f" ({format_task_name(metrics['task'])}, {metrics['protocol']})"
    return list(lines.values())


def format_bias_metrics(split_metrics: Metrics) -> TableRow:
    if "coverage@10" not in split_metrics:
        return {}
    subsets = split_metrics["subsets"]
    recalls = {f"{end} recall": f"{subsets[end]['recall@10']:.4f}" for end in ("head", "tail") if end in subsets}
    return recalls | {label: f"{split_metrics[name]:.3f}" for name, label in BIAS_METRIC_LABELS.items()}


def format_comparison_rows(metrics: Metrics) -> list[TableRow]:
    split, first = metrics["part"], metrics["entries"][0]
    rows = []
    for entry in metrics["entries"]:
        difference = "" if entry is first else "{mean:+.4f} [{low:+.4f}, {high:+.4f}]".format(**entry["difference"])
        difference_column = {f"{metrics['headline']} beside the first [95%]": difference}
        rows.append(
            {
                "model": entry["name"],
                **format_metrics(entry[split], SUMMARY_METRICS),
                **difference_column,
                **format_bias_metrics(entry[split]),
            }
        )
    return rows
