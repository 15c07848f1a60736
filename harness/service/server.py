"""Starts the service on its state folder, and stops it."""

import asyncio
import contextlib
import fcntl
import ipaddress
import logging
import shutil
import signal
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from harness.core.errors import UsageError
from harness.service.database import Database
from harness.service.intake import Intake
from harness.service.limits import Limits
from harness.service.routes import Routes
from harness.service.runner import Runner
from harness.service.tokens import Token, find_token
from harness.warm import Desk

_SWEEP_S = 60
_BACKLOG = 1024


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    state: Path
    token_file: Path | None
    limits: Limits
    allow_unconfined: bool
    config: Mapping[str, Any]


def serve(options: Options, say: Callable[[str], None]) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP."""
    with _claim(options.state) as state:
        token = find_token(options.token_file, state)
        with _listen(options) as listener, contextlib.closing(Database(state / "jobs.sqlite")) as database:
            asyncio.run(_serve(options, state, token, listener, database, say))


async def _serve(
    options: Options,
    state: Path,
    token: Token,
    listener: socket.socket,
    database: Database,
    say: Callable[[str], None],
) -> None:
    desk, config = Desk(state / "sources"), {**options.config, "confine_judge": True}
    runner = Runner(database, desk, config, options.allow_unconfined, say)
    routes = Routes(database, runner, Intake(desk, config, options.limits), token, options.limits, say)
    stopped = asyncio.Event()

    def stop() -> None:
        runner.stop()
        stopped.set()

    _on_signals(stop)
    silent = logging.Logger("aiohttp", logging.CRITICAL + 1)  # it would quote a malformed token header
    http = web.AppRunner(
        routes.application(),
        access_log=None,
        logger=silent,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=0.5,
    )
    await http.setup()
    runner.start()
    try:
        await asyncio.wrap_future(runner.started)
        _on_signals(stop)  # over Ray's, which prints a stack as if for a crash
        if not stopped.is_set():
            await web.SockSite(http, listener, backlog=_BACKLOG).start()
            _announce(listener, state, token, runner.environment, say)
        while not stopped.is_set():
            with contextlib.suppress(sqlite3.Error):  # the next sweep tries again
                await asyncio.to_thread(database.expire, time.time() - options.limits.keep_s)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), min(_SWEEP_S, max(options.limits.keep_s, 1)))
    finally:
        runner.stop()
        await http.cleanup()
        await asyncio.to_thread(runner.join)


def _on_signals(stop: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)


def _announce(
    listener: socket.socket,
    state: Path,
    token: Token,
    environment: Mapping[str, Any],
    say: Callable[[str], None],
) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    for note in environment.get("notes", ()):
        say(f"note: {note}")
    if token.readable:
        say(f"The token is in {token.readable}, where submitted code can read it. See docs/service.md.")
    if not address.is_loopback:
        say("warning: This is plain HTTP: the token and the sources cross the network unencrypted.")
    name = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    draft = state / ".url"
    draft.write_text(f"http://{name}:{port}\n")
    draft.replace(state / "url")
    say(f"Serving at http://{name}:{port}, with the jobs in {state}. Ctrl-C stops it.")


@contextlib.contextmanager
def _claim(state: Path) -> Iterator[Path]:
    """The kernel frees the lock of a service that is killed."""
    with contextlib.ExitStack() as exits:
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
            fcntl.flock(exits.enter_context((state / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another service uses {state}.", "Stop it, or name another --state.") from None
        except OSError as error:
            raise UsageError(f"{state}: {error.strerror}.", "Name a writable folder with --state.") from None
        exits.callback(_tidy, state)
        _tidy(state)
        yield state.resolve()


def _tidy(state: Path) -> None:
    """Removes only what a service makes, since the folder may be one that holds more."""
    (state / "url").unlink(missing_ok=True)
    for pattern in ("problem-" + "[0-9a-f]" * 32, "job-" + "?" * 8):
        for folder in state.glob(f"sources/{pattern}"):
            shutil.rmtree(folder, ignore_errors=True)


def _listen(options: Options) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    if not options.host.strip():  # as from a variable that is not set; it would mean every address
        raise UsageError("--host is empty.", "Name an address, or leave it out.")
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        message = f"Cannot listen on {options.host} port {options.port}: {error}."
        raise UsageError(message, "Choose another --port or --host.") from None
