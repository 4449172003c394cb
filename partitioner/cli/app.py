"""The `partitioner` command."""

import io
import sys

import typer

from partitioner.cli import (
    calibrate_commands,
    plan_commands,
    profile_commands,
    report_commands,
    run_commands,
)
from partitioner.cli.option_groups import with_groups
from partitioner.core.errors import PartitionerError

app = typer.Typer(
    help="Find the best place to cut a PyTorch model between a device and a server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(profile_commands.profile, profile_commands.profile_all, profile_commands.show),
    *(profile_commands.import_, profile_commands.export, calibrate_commands.calibrate),
    *(plan_commands.plan, plan_commands.sweep, report_commands.report, report_commands.remake),
    *(run_commands.serve, run_commands.link, run_commands.verify),
):
    app.command(command.__name__.rstrip("_").replace("_", "-"))(with_groups(command))


def main() -> None:
    """Run a command. Bad input ends with one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal or a pipe may have no µ, or no letter for a layer's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="partitioner")
    except PartitionerError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
