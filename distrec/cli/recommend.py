"""`distrec recommend`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from distrec.cli import options, tables
from distrec.core import telemetry

if TYPE_CHECKING:
    import pyarrow as pa

    from distrec.inference.recommender import Recommender


def recommend_items(
    run: options.ModelUri,
    user: Annotated[list[str] | None, typer.Option(metavar="ID", help="A user; may be repeated. Default: all.")] = None,
    history: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ITEM[:TYPE]",
            help="An item, oldest first; continues one --user's history. The default type is the log's most frequent.",
        ),
    ] = None,
    at: options.RequestTime = None,
    k: options.K = 10,
    out: options.OutFile = None,
    exclude_seen: options.ExcludeSeen = None,
    available: options.Available = None,
    novelty: options.Novelty = 0.0,
    explain: options.Explain = False,
) -> None:
    """List the best items for users or for a history."""
    model = options.load_model(run, out, available)
    batches = model.recommend_in_parts(
        user or None,
        _parse_history_arguments(model, history) if history else None,
        k,
        at=at,
        exclude_seen=exclude_seen,
        available=available,
        novelty=novelty,
        explain=explain,
    )
    with telemetry.log_to_stderr():
        tables.write_or_print_tables(_log_cold_users(batches if out else map(model.with_titles, batches)), out)


def _parse_history_arguments(model: Recommender, arguments: list[str]) -> list[dict[str, str]]:
    """Split each argument into `ITEM:TYPE` if the part before its last colon is a known item and the whole is not."""
    from distrec.data.schema.columns import EVENT_TYPE, ITEM
    from distrec.inference.recommender import to_id_array

    def is_known_item(item_id: str) -> bool:
        return bool(item_id.strip()) and model.lookup_item_indices(to_id_array([item_id]))[0] >= 0

    entries = []
    for argument in arguments:
        item_id, _, event_type = argument.rpartition(":")
        has_type = is_known_item(item_id) and not is_known_item(argument)
        entries.append({ITEM: item_id, EVENT_TYPE: event_type} if has_type else {ITEM: argument})
    return entries


def _log_cold_users(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Pass `batches` through and log the cold users, because a mistyped id gets plausible recommendations."""
    from distrec.data.schema.columns import COLD, USER

    for batch in batches:
        yield batch
        if COLD in batch.column_names and (users := batch[USER].filter(batch[COLD]).unique().to_pylist()):
            named = ", ".join("this history" if user is None else repr(user) for user in users)
            telemetry.log_message(f"The model has nothing to go on for {named}, so the list is not personal")
