"""Judges sources from Python, in this process or on a service."""

import contextlib
import itertools
import json
import os
import random
import re
import ssl
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, Self

import urllib3

from harness.core.errors import MachineError, UsageError
from harness.core.result import Result
from harness.core.task import Task

if TYPE_CHECKING:
    from harness.tasks import EvaluatorHandle, Judged, TaskEvaluator

Finished = tuple[int, list[Result]]

_MOST_IN_FLIGHT = 10_000  # as many ids as the service takes in one poll
_LOOK_EVERY_S = 0.05  # for results, while there are still tasks to send
_SIGNAL_S = 0.1  # a longer wait would sleep through a signal that another thread receives
_POLL_S = 30
_REPLY_S = 60
_TRY_AGAIN = (408, 502, 503, 504)


class Client:
    """With a `url`, a service judges. With none, processes of this client's own do, until `close`.

    `token` defaults to $KERNELGAUGE_TOKEN. A service that cannot answer or judge is given `patience_s`.
    `settings` go with every task. Only a local client takes a `config`, and settings such as `device`.
    It stores no results, and of the service's limits it has only those on sources.
    Threads may share a client.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        patience_s: float = 300,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._handle: EvaluatorHandle | None = None
        self._is_closed = False
        self._open: Callable[[], _Line]
        if url is not None:
            if config is not None:
                raise UsageError("A service has its own config.", "Pass --config to `kernelgauge serve`.")
            self._settings = settings
            self._open = partial(_Remote, _read_url(url), _read_token(token), patience_s)
            return
        from harness import tasks
        from harness.config import check_settings, combine
        from harness.formats.workspace import load_config

        run_wide, self._settings = tasks.split_run_wide(check_settings(settings, "Client()"))
        defaults = load_config(None, None if config is None else os.fspath(config)) | run_wide
        self._handle = tasks.EvaluatorHandle(combine({"Client()": defaults}))
        self._handle.get()
        self._open = partial(_Local, self._handle, defaults)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        if self._handle:
            self._handle.close()

    def evaluate(
        self, reference: str, candidate: str, problem_yaml: str = "", **settings: Any
    ) -> list[Result]:
        """One Result for each case. The arguments are texts, and `candidate` may be a model's raw answer."""
        ((_, results),) = self._stream(
            [Task(reference, candidate, problem_yaml, settings)], 1, numbered=False
        )
        return results

    def evaluate_many(
        self, tasks: Iterable[Task | tuple[str, str]], in_flight: int = 256
    ) -> Generator[Finished, None, None]:
        """Yields each task's index and results as it finishes, and takes a task only when there is room.

        After a task that is refused, those before it are still yielded, and then UsageError is raised.
        Closing the iterator cancels what is in flight.
        """
        if not isinstance(in_flight, int) or not 1 <= in_flight <= _MOST_IN_FLIGHT:
            raise UsageError(f"in_flight cannot be {in_flight!r}.", f"Give 1 to {_MOST_IN_FLIGHT}.")
        return self._stream(tasks, in_flight, numbered=True)

    def _stream(self, tasks: Iterable[Any], most: int, numbered: bool) -> Generator[Finished, None, None]:
        if self._is_closed:
            raise UsageError("This client is closed.", "Make a new one.")
        refusal, left, end = None, iter(tasks), object()
        with contextlib.closing(self._open()) as line:
            looked = time.monotonic()
            for index in itertools.count():
                try:
                    if (task := next(left, end)) is end:  # making a Task may refuse it too
                        break
                    task = self._complete(task)
                    while pause_s := line.offer(index, task):
                        yield from line.collect(pause_s)
                except UsageError as error:
                    refusal = UsageError(f"task {index}: {error.message}", error.hint) if numbered else error
                    break
                if time.monotonic() - looked > _LOOK_EVERY_S and len(line) < most:
                    yield from line.collect(0)
                    looked = time.monotonic()
                while len(line) >= most:
                    yield from line.collect(_POLL_S)
            while len(line):
                yield from line.collect(_POLL_S)
        if refusal:
            raise refusal

    def _complete(self, task: Any) -> Task:
        if isinstance(task, tuple | list) and len(task) == 2:
            task = Task(*task)
        if not isinstance(task, Task):
            raise UsageError(f"{type(task).__name__} is no task.", "Give a Task, or (reference, candidate).")
        hint = "Give the file's contents, or use harness.evaluate."
        if _is_file_name(task.reference):
            raise UsageError("reference is a path.", hint)
        if _is_file_name(task.candidate) and os.path.isfile(task.candidate):  # a model may write anything
            raise UsageError("candidate is a path.", hint)
        return replace(task, settings={**self._settings, **task.settings})


class _Line(Protocol):
    """One stream's tasks in flight."""

    def __len__(self) -> int: ...

    def offer(self, index: int, task: Task) -> float:
        """0 if the task was taken, or else the seconds after which to offer it again."""

    def collect(self, wait_s: float) -> Iterator[Finished]:
        """Those that have finished, as soon as there is one. It may give up before `wait_s`."""

    def close(self) -> None:
        """Cancels the rest."""


class _Local:
    def __init__(self, handle: "EvaluatorHandle", config: Mapping[str, Any]) -> None:
        self._evaluator: TaskEvaluator = handle.get()
        self._config = config
        self._flying: dict[Future[Judged], int] = {}
        self._ended: SimpleQueue[Future[Judged]] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._flying)

    def offer(self, index: int, task: Task) -> float:
        future = self._evaluator.submit_task(task, self._config)
        self._flying[future] = index
        future.add_done_callback(self._ended.put)
        return 0

    def collect(self, wait_s: float) -> Iterator[Finished]:
        with contextlib.suppress(Empty):
            future = self._ended.get(timeout=min(wait_s, _SIGNAL_S))
            while True:
                yield self._flying.pop(future), future.result().results
                future = self._ended.get_nowait()

    def close(self) -> None:
        for future in reversed(self._flying):  # or each would be started as the one before it ends
            self._evaluator.cancel_task(future)


class _Patience(urllib3.Retry):
    """Tries again for `seconds` from the first failure, where urllib3 would count the tries."""

    seconds = 0.0
    since: float | None = None

    def new(self, **changes: Any) -> Self:
        after = super().new(**changes)
        after.seconds, after.since = self.seconds, self.since or time.monotonic()
        # urllib3 recurses for each try, so a long wait needs longer pauses.
        after.backoff_max = max(1, (time.monotonic() - after.since) / 50)
        return after

    def is_exhausted(self) -> bool:
        if _is_untrusted(self.history[-1].error):
            return True
        # One failure shows nothing: an idle connection may just have been closed.
        return len(self.history) > 1 and time.monotonic() - (self.since or 0) >= self.seconds


def _is_untrusted(error: Exception | None) -> bool:
    return error is not None and any(isinstance(each, ssl.SSLCertVerificationError) for each in error.args)


class _Remote:
    """Each task has a key, so sending it again after a lost reply makes no second job."""

    def __init__(self, url: str, token: str, patience_s: float) -> None:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._http = urllib3.connection_from_url(url, headers=headers, timeout=_POLL_S + _REPLY_S)
        self._url, self._prefix, self._patience_s = url, urllib3.util.parse_url(url).path or "", patience_s
        self._retries = _Patience(
            total=None,
            allowed_methods=None,
            status_forcelist=_TRY_AGAIN,
            raise_on_status=False,
            backoff_factor=0.025,
            respect_retry_after_header=False,  # `offer` does, and collects results in the meantime
        )
        self._retries.seconds = patience_s
        self._stream = uuid.uuid4().hex
        self._flying: dict[str, tuple[int, Task]] = {}
        self._refusals = 0
        self._faulty_since: float | None = None

    def __len__(self) -> int:
        return len(self._flying)

    def offer(self, index: int, task: Task) -> float:
        reply = self._ask("/v1/jobs", vars(task) | {"key": f"{self._stream}-{index}"})
        if "retry_after" in reply:
            self._refusals += 1
            return min(reply["retry_after"] * min(self._refusals, 4) * random.uniform(1, 1.5), _POLL_S)
        self._refusals = 0
        self._flying[reply["id"]] = index, task
        return 0

    def collect(self, wait_s: float) -> Iterator[Finished]:
        wait_s = min(wait_s, max(self._patience_s, 1))
        reply = self._ask(f"/v1/poll?wait={wait_s:.3f}", {"ids": list(self._flying)}) if self else {}
        if "jobs" not in reply:
            time.sleep(reply.get("retry_after", wait_s))
            return
        finished = [(self._flying.pop(job["id"])[0], job["results"]) for job in reply["jobs"]]
        for index, rows in finished:
            yield index, list(map(Result.from_dict, rows))
        for job_id in reply["unknown"]:  # it has expired, or the service has come back with a new folder
            lost = self._flying.pop(job_id)
            while pause_s := self.offer(*lost):
                time.sleep(pause_s)
        self._bear(None if finished else reply.get("fault"))

    def _bear(self, fault: str | None) -> None:
        now = time.monotonic()
        self._faulty_since = (self._faulty_since or now) if fault else None
        if self._faulty_since and now - self._faulty_since >= self._patience_s:
            message = f"{self._url} has been unable to judge for {self._patience_s:g} s: {fault}"
            raise MachineError(message, "Mend its machine. /health shows when it judges again.")

    def close(self) -> None:
        with contextlib.suppress(urllib3.exceptions.HTTPError), self._http:
            for job_id in reversed(self._flying):
                path = f"{self._prefix}/v1/jobs/{job_id}"
                self._http.request("DELETE", path, retries=False, redirect=False, timeout=5)

    def _ask(self, path: str, request: Mapping[str, Any]) -> dict[str, Any]:
        try:
            body = json.dumps(request, default=str).encode()  # a torch.dtype is read by its name
        except (TypeError, ValueError) as error:
            raise UsageError(f"settings cannot be sent: {error}.", "Use text as keys.") from None
        try:
            response = self._http.request(
                "POST", self._prefix + path, body, retries=self._retries, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            if _is_untrusted(cause):
                raise MachineError(f"{self._url}: {cause}", "Name its authority in SSL_CERT_FILE.") from None
        else:
            if response.status not in _TRY_AGAIN:
                return self._read(response)
            cause = f"{response.status} {response.data[:300].decode(errors='replace')}"
        message = f"{self._url} has not answered for {self._patience_s:g} s: {cause}"
        raise MachineError(message, "Check the address, and that `kernelgauge serve` runs.")

    def _read(self, response: urllib3.BaseHTTPResponse) -> dict[str, Any]:
        if response.status == 429:
            after = response.headers.get("Retry-After", "")
            return {"retry_after": max(int(after), 1) if after.isdecimal() else 1}
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if not isinstance(reply, dict) or not reply.keys() & {"id", "jobs", "error"}:
            message = f"{self._url} answers {response.status}, and not as kernelgauge's service does."
            raise MachineError(message, "Check the address.")
        if response.status == 401:
            raise UsageError(f"{self._url} refuses the token.", "Give the one that the service was given.")
        if response.status >= 300:
            kind = UsageError if response.status < 500 else MachineError
            raise kind(str(reply.get("error")), reply.get("fix", ""))
        return reply


def _is_file_name(text: str) -> bool:
    return text.endswith(".py") and text.split() == [text]


def _read_url(url: str) -> str:
    url = str(url).strip().rstrip("/")
    with contextlib.suppress(urllib3.exceptions.LocationParseError):
        parts = urllib3.util.parse_url(url)
        has_extras = parts.auth or parts.query is not None or parts.fragment is not None
        if parts.scheme in ("http", "https") and parts.host and not has_extras and " " not in url:
            return url
    raise UsageError("url is no address of a service.", "Write it as http://127.0.0.1:8177.")


def _read_token(token: str | None) -> str:
    token = (os.environ.get("KERNELGAUGE_TOKEN", "") if token is None else token).strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise UsageError("There is no usable token.", "Pass token=, or set KERNELGAUGE_TOKEN.")
    return token
