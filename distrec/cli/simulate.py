"""`distrec simulate`."""

from typing import Annotated

import typer

from distrec.cli import options, tables
from distrec.core.errors import InputError

FILES = ("events.parquet", "items.parquet", "truth.parquet")


def simulate_ratings(
    out: Annotated[str, typer.Option(metavar="DIRECTORY", help="Where the three files go.")] = "runs/simulated",
    users: Annotated[int, typer.Option(metavar="N", min=1, max=2_000_000_000)] = 2000,
    items: Annotated[int, typer.Option(metavar="N", min=2, max=20_000_000)] = 1000,
    ratings: Annotated[int | None, typer.Option(metavar="N", min=1, help="Roughly. Default: 30 a user.")] = None,
    drift: Annotated[float, typer.Option(help="How far a typical item's rating falls over its life.")] = 1.0,
    missing: Annotated[float, typer.Option(help="The fraction of rows with a review and no rating.")] = 0.0,
    dishonest: Annotated[float, typer.Option(help="The fraction of users who give 6 - r.")] = 0.0,
    text: Annotated[bool, typer.Option(help="Write reviews.")] = True,
    seed: Annotated[int, typer.Option(metavar="N", min=0)] = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a rating log with known biases. Beside it go its items, and true ratings to test on."""
    from distrec.core import storage
    from distrec.data.simulate import RatingSimulator, SimulationConfig
    from distrec.workflows import output_files

    for name, value, low, high in (("drift", drift, -4, 4), ("missing", missing, 0, 1), ("dishonest", dishonest, 0, 1)):
        if not low <= value <= high:
            raise InputError(f"--{name} {value}: expected a number from {low} to {high}")
    max_ratings = users * items // 2
    if (ratings := ratings or min(30 * users, max_ratings)) > max_ratings:
        raise InputError(f"--ratings {ratings}: at most half of the pairs can be rated, which is {max_ratings:,}")
    uris = [storage.join(storage.resolve_uri(out), name) for name in FILES]
    for uri in uris:
        output_files.check_replaceable(uri, output_files.is_marked_output)
        if storage.exists(uri) and not overwrite:
            raise InputError(f"{uri} exists; choose another --out, or pass --overwrite to replace it")
    simulator = RatingSimulator(SimulationConfig(users, items, ratings, drift, missing, dishonest, text, seed))
    for uri, content in zip(
        uris,
        (simulator.generate_events(), [simulator.generate_items()], simulator.generate_ground_truth()),
        strict=True,
    ):
        tables.write_or_print_tables(map(output_files.mark_as_output, content), uri)
