"""`distrec inspect`."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from distrec.cli import options

MAX_NAMES = 12
LabeledLines = Iterator[tuple[str, str]]


def inspect_input(
    events: options.Events = None,
    items: options.Items = None,
    config: options.ConfigFile = None,
    sets: options.Sets = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what the input holds, and which models it suits. Nothing is written."""
    from distrec.config.resolve import resolve_config
    from distrec.core import telemetry
    from distrec.workflows import inspection

    with telemetry.report_to_stderr():
        summary = inspection.inspect_input(
            resolve_config("mabsrec", config, options.collect_settings(sets, events, items))
        )
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    sections = [_describe_events(summary), _describe_item_file(summary), _describe_models(summary)]
    print("\n\n".join(filter(None, ("\n".join(f"{name:<12}{text}" for name, text in lines) for lines in sections))))


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES:,} more" if names[MAX_NAMES:] else "")


def _describe_columns(summary: dict[str, Any]) -> LabeledLines:
    """Column names from a file are formatted with `repr`, which escapes control characters."""
    yield (
        "Columns",
        ", ".join(
            n if n == source_name else f"{n} from {source_name!r}" for n, source_name in summary["columns"].items()
        ),
    )
    if summary["ignored_columns"]:
        yield "Ignored", _format_names(list(map(repr, summary["ignored_columns"])))


def _describe_events(summary: dict[str, Any]) -> LabeledLines:
    def format_count(count: int) -> str:
        return f"{count:,} ({count / summary['events']:.1%})"

    yield "Rows", f"{summary['rows']:,}" + (f" in {summary['files']:,} files" if summary["files"] > 1 else "")
    yield from _describe_columns(summary)
    skipped = [f"{count:,} with {reason}" for reason, count in summary["skipped"].items()]
    skipped += [f"{summary['duplicates']:,} equal to another row"] if summary["duplicates"] else []
    yield "Left out", ", ".join(skipped) or "none"
    yield from ((name.title(), f"{summary[name]:,}") for name in ("events", "users", "items"))
    if summary["first_time"]:
        yield "Times", f"{summary['first_time']} to {summary['last_time']}"
        yield "Ties", f"{format_count(summary['tied_times'])} have the time of their user's event before"
    yield "Histories", ", ".join(f"{name} {length:,}" for name, length in summary["history_lengths"].items())
    yield "Repeats", f"{format_count(summary['repeats'])} are on an item that their user already had"
    if types := Counter(summary["event_types"]):
        yield "Types", _format_names([f"{name!r} {format_count(count)}" for name, count in types.most_common()])
    if summary["returns"]:
        yield "Returns", f"{format_count(summary['returns'])} are returns, refunds or removals"
    if summary["ratings"]:
        scale = "from {min_rating:g} to {max_rating:g}, mean {mean_rating:.3f}".format(**summary)
        yield "Ratings", f"{format_count(summary['ratings'])}, {scale}"
    if summary["reviews"]:
        yield "Reviews", format_count(summary["reviews"])
    if summary["propensities"]:
        yield "Propensity", format_count(summary["propensities"])
    for user, count in summary["crawlers"].items():
        yield "Heavy user", f"{user!r} has {format_count(count)}"
    if summary["split"]:
        yield "Task", f"{summary['task'].replace('-', ' ')}, with split.by={summary['split']}"


def _describe_item_file(summary: dict[str, Any]) -> LabeledLines:
    if item_file := summary["item_file"]:
        yield (
            "Item file",
            f"{item_file['items']:,} items, with {item_file['matched']:,} of the events' {summary['items']:,}",
        )
        yield from _describe_columns(item_file)
        yield "Filled", ", ".join(f"{name} {count:,}" for name, count in item_file["filled"].items()) or "ids only"
        yield from ((name.title(), f"{item_file[name]:,}") for name in ("categories", "unavailable") if item_file[name])


def _describe_models(summary: dict[str, Any]) -> LabeledLines:
    for name, verdict in summary["models"].items():
        yield name, "; ".join(["suits" if verdict["suits"] else "does not suit", *verdict["notes"]])
