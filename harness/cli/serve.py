"""The `serve` command."""

import importlib.util
import math
from pathlib import Path
from typing import Any

import click

from harness.cli.options import config_option, device_option, ray_option, read_flags
from harness.cli.output import say
from harness.core.errors import UsageError

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen.")
@click.option(
    "--port", default=8177, type=click.IntRange(0, 65535), metavar="N", help="The port, or 0 for any."
)
@click.option(
    "--state",
    default="results/service",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder that keeps the jobs between starts.",
)
@click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Holds the token or its hash. Default: $KERNELGAUGE_TOKEN, else one is made in the state folder.",
)
@click.option(
    "--max-queue", default=10_000, type=click.IntRange(1), metavar="N", help="How many jobs may be open."
)
@click.option(
    "--max-timeout",
    default=300,
    type=_POSITIVE,
    metavar="SECONDS",
    help="The longest timeout that a job may ask for.",
)
@click.option(
    "--keep-hours", default=24, type=_POSITIVE, metavar="HOURS", help="How long an ended job is kept."
)
@click.option("--allow-unconfined", is_flag=True, help="Start even if submitted code cannot be confined.")
@config_option
@device_option
@ray_option
@click.option("--timeout", metavar="SECONDS", help="The timeout of jobs that name none.")
@click.option("-j", "--jobs", metavar="N", help="How many builds run at once. Default: one a core.")
def serve(**options: Any) -> None:
    """Judge sources that are sent over HTTP.

    Every request needs the token, and whoever has the token can run code on this machine. Accepted jobs
    survive a restart. docs/service.md has the routes.

    A job is one candidate, so a config's `baselines` and `all_drafts` have no effect. --max-timeout caps a
    job's `timing_budget_s` too.
    """
    if missing := [name for name in ("aiohttp", "prometheus_client") if not importlib.util.find_spec(name)]:
        hint = "In kernelgauge's checkout, run: pip install '.[serve]'"
        raise UsageError(f"serve needs {' and '.join(missing)}.", hint)
    from harness.config import combine
    from harness.formats.workspace import load_config
    from harness.service import server
    from harness.service.limits import Limits

    for name in ("max_timeout", "keep_hours"):
        if not math.isfinite(options[name]):
            raise UsageError(f"--{name.replace('_', '-')} cannot be {options[name]}.", "Give a number.")
    limits = Limits(options["max_queue"], options["max_timeout"], 3600 * options["keep_hours"])
    config = load_config(None, options["config"]) | read_flags(options)
    settings = combine({"the config": config})
    if options["timeout"] and settings.timeout > limits.timeout_s:
        raise UsageError("--timeout is above --max-timeout.", "Lower the one or raise the other.")
    config |= {
        name: min(getattr(settings, name), limits.timeout_s) for name in ("timeout", "timing_budget_s")
    }
    chosen = {name: options[name] for name in ("host", "port", "state", "token_file", "allow_unconfined")}
    server.serve(server.Options(**chosen, limits=limits, config=config), say)
