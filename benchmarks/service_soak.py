"""Soaks the service: `python benchmarks/service_soak.py`. Exits with 1 if a check fails.

Clients submit distinct candidates, which are really judged, on the CPU and untimed. A tenth crash, hang, do
not parse, or are malformed requests. Half-way the service gets SIGKILL, and is started again. Checked:

- each accepted job has exactly one result, with the right status, and the client's is the stored one;
- the memory of the service and of its lasting children is flat, in each of its two lives;
- no process outlives the service, after SIGKILL or after SIGTERM.
"""

import contextlib
import json
import os
import secrets
import signal
import sqlite3
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from _common import ROOT, SMALL_REFERENCE, Deadline, begin, make_parser, report, unused
from _service import wait_for_url

from harness import Client, Result, UsageError

_HEAD = (
    "import ctypes, subprocess, time, torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n"
)
_RIGHT, _REFUSED = "torch_only", "refused"
_BODIES = {
    _RIGHT: "return x + x",
    "crash": "ctypes.string_at(0)",
    "timeout": "subprocess.Popen(['sleep', '9999'], start_new_session=True); time.sleep(9999)",
    "compile_error": "return = =",
    _REFUSED: "return x + x",
}
_SETTINGS: dict[str, Any] = {"timing": False, "trials": 1, "stress": False}
_PROBLEMS = 4
_HANG_S = 1
_LASTING_S = 10  # workers are younger
_MOST_GROWTH_MB = {"service": 5, "children": 20}
_LEAST_FOR_MEMORY = 200  # jobs in a life; in fewer, warming up is all there is to see
_DYING_S = 20


def expected(number: int) -> str:
    return list(_BODIES)[1 + number // 10 % 4] if number % 10 == 5 else _RIGHT


class Service:
    """Its processes are known by a variable that they all inherit."""

    def __init__(self, work: Path, queue: int) -> None:
        self.token, self.state, self.url = secrets.token_hex(16), unused(work / "state"), ""
        self._work, self._queue, self._mark = work, queue, secrets.token_hex(8)

    def start(self) -> None:
        (self.state / "url").unlink(missing_ok=True)
        port = self.url.rpartition(":")[2] or "0"
        options = ["--device", "cpu", "--port", port, "--max-queue", str(self._queue), "--state", self.state]
        env = {"KERNELGAUGE_TOKEN": self.token, "KERNELGAUGE_SOAK": self._mark, "TMPDIR": str(self._work)}
        with (self._work / "service.log").open("a") as log:
            command: list[Any] = [sys.executable, ROOT / "run.py", "serve", *options]
            self.process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
        if not (url := wait_for_url(self.process, self.state)):
            sys.exit((self._work / "service.log").read_text())
        self.url = url

    def stop(self, number: int) -> int:
        """How many processes are left."""
        self.process.send_signal(number)
        self.process.wait()
        deadline = Deadline(time.monotonic() + _DYING_S)
        while self.processes() and deadline.left:
            time.sleep(0.1)
        return len(self.processes())

    def processes(self) -> list[Path]:
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (folder / "environ").read_bytes():
                    found.append(folder)
        return found

    def memory_mb(self) -> dict[str, float]:
        """Resident and not backed by a file. A forked child's share of its parent's counts again."""
        sizes = dict.fromkeys(_MOST_GROWTH_MB, 0.0)
        for folder in self.processes():
            with contextlib.suppress(OSError, IndexError):
                born_s = int((folder / "stat").read_text().rpartition(")")[2].split()[19]) / 100
                size = int((folder / "status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6
                if int(folder.name) == self.process.pid:
                    sizes["service"] = size
                elif time.clock_gettime(time.CLOCK_BOOTTIME) - born_s > _LASTING_S:
                    sizes["children"] += size
        return sizes


def submit(service: Service, numbers: range, seen: defaultdict[int, list[list[Result] | None]]) -> None:
    client = Client(service.url, token=service.token, **_SETTINGS)
    for number in numbers:
        kind = expected(number)
        reference = f"{SMALL_REFERENCE}# problem {number % _PROBLEMS}\n"
        candidate = f"{_HEAD}        {_BODIES[kind]}\n" + f"# candidate {number}\n" * 250
        timeout = {"timeout": _HANG_S, _REFUSED: "soon"}.get(kind, 60)
        try:
            seen[number].append(client.evaluate(reference, candidate, timeout=timeout))
        except UsageError:
            seen[number].append(None)


def growth(samples: list[tuple[int, dict[str, float]]]) -> dict[str, dict[str, float]]:
    """Medians over the second and the last quarter of a life's jobs. The first is warming up."""
    first, last = samples[0][0], samples[-1][0]
    quarters = defaultdict(list)
    for done, sizes in samples:
        quarters[min(4 * (done - first) // (last - first), 3)].append(sizes)
    return {
        name: {
            when: statistics.median(sizes[name] for sizes in quarters[quarter])
            for when, quarter in (("early", 1), ("late", 3))
        }
        for name in _MOST_GROWTH_MB
    }


def check_results(state: Path, seen: dict[int, Any], count: int) -> tuple[dict[str, Any], list[str]]:
    with contextlib.closing(sqlite3.connect(state / "jobs.sqlite")) as database:
        jobs = database.execute("SELECT results, strikes FROM jobs").fetchall()
    stored = Counter(Result.from_dict(row) for results, _ in jobs for row in json.loads(results or "[]"))
    received = Counter(row for answers in seen.values() for rows in answers for row in rows or ())
    statuses = {n: [rows[0].status.value if rows else _REFUSED for rows in seen[n]] for n in sorted(seen)}
    accepted = sum(expected(number) != _REFUSED for number in range(count))
    faults = [
        f"submission {number} gave {statuses.get(number)}, not {expected(number)}"
        for number in range(count)
        if statuses.get(number) != [expected(number)]
    ]
    if not accepted == len(jobs) == stored.total() == len({row.source_hash for row in stored}):
        faults.append(
            f"{accepted} submissions were valid, but {len(jobs)} jobs have {stored.total()} results"
        )
    if stored != received:
        faults.append("the clients' results are not the stored ones")
    return {
        "accepted": len(jobs),
        "results": stored.total(),
        "statuses": dict(Counter(each for found in statuses.values() for each in found)),
        "jobs_run_again": sum(strikes > 0 for _, strikes in jobs),
    }, faults


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--submissions", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    work, deadline = begin(args)
    service = Service(work, queue=max(3 * args.clients // 4, 1))  # so that clients meet 429 too
    seen: defaultdict[int, list[list[Result] | None]] = defaultdict(list)
    lives: list[list[tuple[int, dict[str, float]]]] = []
    left = {}
    service.start()
    started = time.monotonic()
    shares = [range(first, args.submissions, args.clients) for first in range(args.clients)]
    clients = [threading.Thread(target=submit, args=(service, each, seen), daemon=True) for each in shares]
    try:
        for client in clients:
            client.start()
        for until, ending in ((args.submissions // 2, signal.SIGKILL), (args.submissions, signal.SIGTERM)):
            if lives:
                service.start()
            lives.append([])
            while deadline.left and any(map(threading.Thread.is_alive, clients)):
                if (done := sum(map(bool, list(seen.values())))) >= until:
                    break
                lives[-1].append((done, service.memory_mb()))
                time.sleep(0.25)
            left[ending.name] = service.stop(ending)
    finally:
        service.process.kill()
    summary, faults = check_results(service.state, seen, args.submissions)
    summary |= {"seconds": time.monotonic() - started, "processes_left": left}
    faults += [f"{count} processes outlived {name}" for name, count in left.items() if count]
    for number, samples in enumerate(lives, 1):
        if samples and samples[-1][0] - samples[0][0] >= _LEAST_FOR_MEMORY:
            summary[f"memory_mb_life_{number}"] = sizes = growth(samples)
            for name, most in _MOST_GROWTH_MB.items():
                if (grown := sizes[name]["late"] - sizes[name]["early"]) > most:
                    faults.append(f"in life {number}, memory of the {name} grew by {grown:.0f} MB")
        else:
            summary[f"memory_mb_life_{number}"] = "too few jobs to tell"
    report(summary | {"faults": faults}, {"memory": lives}, args.out)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
