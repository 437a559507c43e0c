"""`distrec doctor`."""

from typing import Annotated

import typer

from distrec.cli import options


def run_doctor(
    store: Annotated[
        list[str] | None, typer.Option(metavar="URI", help="A directory or s3:// URI to try; may be repeated.")
    ] = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Also start or join Ray, and try each worker.")] = False,
    config: options.ConfigFile = None,
    sets: options.Sets = None,
) -> None:
    """Check the installation, a store and a cluster. Each failure comes with its fix."""
    from distrec.config.resolve import resolve_config
    from distrec.workflows.doctor import run_checks

    exit_code = 0
    for check in run_checks(
        resolve_config("mabsrec", config, options.collect_settings(sets, None, None)), store or [], cluster
    ):
        print(f"{'FAIL' if check.exit_code else 'ok':<6}{check.name:<11}{check.detail}", flush=True)
        if check.fix:
            print(f"{'':<6}{'fix':<11}{check.fix}", flush=True)
        exit_code = max(exit_code, check.exit_code)
    unused_options = [option for option, given in (("--store URI", store), ("--cluster", cluster)) if not given]
    if unused_options:
        print(f"To check more, add {' or '.join(unused_options)}")
    raise typer.Exit(exit_code)
