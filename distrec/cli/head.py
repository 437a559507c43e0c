"""`distrec head`."""

import typer


def start_head(context: typer.Context) -> None:
    """Run a Ray head on loopback for `ray job submit`, until Ctrl-C. Other options go to `ray start`."""
    from distrec.runtime.ray.head import run_head

    raise typer.Exit(1 if run_head(context.args) else 0)
