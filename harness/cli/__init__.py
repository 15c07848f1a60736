"""The command line. Each command has a file, and imports what is slow only when it runs."""

import atexit
import difflib
import gc
import pkgutil
import signal
import traceback
from typing import Any

import click

from harness.cli.output import INTERRUPTED, say
from harness.cli.start_up import seldom_collecting
from harness.core.errors import KernelgaugeError, MachineError, UsageError
from harness.core.version import __version__

_COMMANDS = {
    "run": "harness.cli.run:run",
    "check": "harness.cli.check:check",
    "watch": "harness.cli.watch:watch",
    "profile": "harness.cli.profile:profile",
    "sweep": "harness.cli.sweep:sweep",
    "tune": "harness.cli.tune:tune",
    "compare": "harness.cli.compare:compare",
    "report": "harness.cli.report:report",
    "score": "harness.cli.score:score",
    "feedback": "harness.cli.feedback:feedback_command",
    "audit": "harness.cli.audit:audit",
    "list": "harness.cli.listing:listing",
    "new": "harness.cli.new:new",
    "init": "harness.cli.init:init",
    "serve": "harness.cli.serve:serve",
    "doctor": "harness.cli.doctor:doctor",
    "cache": "harness.cli.cache:cache",
    "daemon": "harness.cli.daemon:daemon_command",
}
_OWN_OPTIONS = ("-h", "--help", "--version")

atexit.register(gc.freeze)  # or the exit spends 50 ms on looking for garbage


class _Main(click.Group):
    """Makes `run` the default command, and turns errors and signals into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or args[0] not in (*_COMMANDS, *_OWN_OPTIONS):
            ctx.meta["implied_run"] = args
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        stops = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            stops.append(signal.SIGHUP)
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in stops}
        try:
            with seldom_collecting():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            say("Interrupted.")
            ctx.exit(INTERRUPTED)
        except KernelgaugeError as error:
            say(f"error: {error.message}")
            if hint := _command_hint(error, ctx.meta.get("implied_run", [])) or error.hint:
                say(f"fix: {hint}")
            ctx.exit(error.exit_code)
        except OSError as error:
            say(f"error: {error}\nfix: Check the permissions and the free space there.")
            ctx.exit(MachineError.exit_code)
        except Exception:  # Python's own exit code, 1, would blame a candidate
            traceback.print_exc()
            say("error: This is a bug in kernelgauge.\nfix: Report it with the traceback above.")
            ctx.exit(MachineError.exit_code)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _command_hint(error: KernelgaugeError, args: list[str]) -> str | None:
    """For a misspelt or misplaced command, which `run` took for a target."""
    for word in args:
        if isinstance(error, UsageError) and error.message.startswith(f"'{word}' "):
            for command in difflib.get_close_matches(word, _COMMANDS, n=1, cutoff=0.75):
                return f"Did you mean the command '{command}'? It goes before any option."
    return None


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="kernelgauge %(version)s")
def main() -> None:
    """Builds, checks and times GPU kernels against a PyTorch reference.

    With no command it does `run`; `run --help` lists the options.

    \b
    Exit codes:
        0  nothing failed
        1  a candidate failed, or a regression was found
        2  bad usage, config or problem
        3  a fault of the harness or the machine
      130  interrupted, with finished results kept
    """
