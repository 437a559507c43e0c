"""`distrec predict`."""

from typing import Annotated

import typer

from distrec.cli import options, tables
from distrec.core import telemetry


def predict_ratings(
    run: options.ModelUri,
    pairs: Annotated[str, typer.Option(metavar="URI", help="Rows with user_id, item_id and perhaps timestamp.")],
    out: options.OutFile = None,
    sets: options.Sets = None,
) -> None:
    """Predict the ratings of pairs of a user and an item. --set takes the columns.* and read.* settings."""
    settings = options.resolve_reader_config(sets, "predict")
    model = options.load_model(run, out, pairs)
    with telemetry.log_to_stderr():
        tables.write_or_print_tables(model.predict_in_parts(pairs, settings), out)
