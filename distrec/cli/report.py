"""`distrec report`."""

from typing import Annotated

import typer


def generate_report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The directory of a run or of a comparison.")],
    user: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Add this user's history and list; may be repeated.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write here instead of RUN/report.html.")] = None,
) -> None:
    """Write the HTML report. It holds no user's id or history unless --user asks."""
    from distrec.workflows.report import write_report

    print(f"Report: {write_report(run, user or [], out)}")
