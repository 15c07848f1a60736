"""The scheduler's stages, carried out by a cluster's actors."""

import contextlib
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.core.settings import Settings
from harness.evaluator.cluster.actor import Actor, ActorLost
from harness.evaluator.cluster.actor_pool import PATIENCE_S, ActorPool
from harness.evaluator.cluster.bundle import pack_sources
from harness.evaluator.cluster.cores import Cores
from harness.evaluator.cluster.host import Built
from harness.evaluator.cluster.nodes import Placement
from harness.evaluator.cluster.sources import Sources
from harness.evaluator.executor import DeviceRunner, Outcome, RunnerAbsent, RunnerLost
from harness.evaluator.job import Job
from harness.evaluator.scheduler import BuildAgain, fault_rows

_MOST_BUILDS = 3  # a candidate may be what takes builders down


@dataclass
class _Remote:
    """The driver keeps a built job, so that it outlives the node that built it."""

    number: int
    sources: Sources
    built: Built | None = None
    holders: set[Actor] = field(default_factory=set)


class RayExecutor:
    patience_s = PATIENCE_S

    def __init__(self, settings: Settings, expected: Collection[str]) -> None:
        self._address = settings.ray
        self.actors = ActorPool(settings, expected, self._on_change)
        self.cores = Cores(self.patience_s)
        self.runtimes: dict[str, bytes] = {}
        self._remotes: dict[int, _Remote] = {}
        self._read_by_reference: defaultdict[Path, set[str]] = defaultdict(set)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._names: Counter[str] = Counter()
        self._confinement: dict[str, Any] = {}
        self._notes: dict[str, None] = {}

    @property
    def builders(self) -> int:
        return max(self.cores.slots, 1)  # with none, a build is what waits for one and then gives up

    def start(self, add: Callable[[DeviceRunner], None]) -> None:
        self._add = add
        self._first = self.actors.start().environment

    def build(self, job: Job, alone: bool) -> str | list[Outcome]:
        while True:
            with contextlib.suppress(BuildAgain):
                built = self._build(job)
                return built if isinstance(built, str) else [self.review(job, outcome) for outcome in built]

    def review(self, job: Job, outcome: Outcome) -> Outcome:
        """Raises BuildAgain if the node lacked files. To the nodes, the job is then a new one."""
        sources = self.remote(job).sources
        try:
            return sources.review(outcome)
        except BuildAgain:
            self.interrupt(job)
            with self._lock:
                self._remotes[id(job)] = _Remote(next(self._numbers), sources)
            raise

    def _build(self, job: Job) -> str | list[Outcome]:
        remote, losses = self.remote(job), 0
        sealed = pack_sources(job, remote.sources).seal()
        while True:
            heard: list[Any] = []
            with self.cores.building(job.source_hash) as placement:
                remote.holders.add(placement.actor)
                try:
                    if job.abandoned:
                        return []
                    for item in placement.actor.stream("build", remote.number, sealed, set(self.runtimes)):
                        heard.append(item)
                    break
                except ActorLost as loss:
                    self.actors.lose(placement, loss)
                    losses += bool(heard)  # or it was gone before it got the job
                    if losses == _MOST_BUILDS:
                        last = f"the last, {placement.name}: {loss}"
                        message = f"{losses} builders were lost while they held it; {last}"
                        return fault_rows(job, "builder_lost", message)
                finally:
                    remote.holders.discard(placement.actor)
        self.actors.did_well(placement)
        if not isinstance(built := heard[-1], Built):
            return list(built)
        self.runtimes.update({name: data for name, data in built.runtimes.items() if data})
        remote.built = Built(built.device, built.bundle, dict.fromkeys(built.runtimes))
        return built.device

    def remote(self, job: Job) -> _Remote:
        with self._lock:
            if id(job) not in self._remotes:
                sources = Sources(job, self._read_by_reference[job.candidate.problem.reference])
                self._remotes[id(job)] = _Remote(next(self._numbers), sources)
            return self._remotes[id(job)]

    def built(self, job: Job) -> _Remote | None:
        """None for one that has ended meanwhile, as an upcoming job may."""
        return self._remotes.get(id(job))

    def interrupt(self, job: Job) -> None:
        if remote := self._remotes.get(id(job)):
            for holder in list(remote.holders):
                holder.tell("forget", remote.number)

    def release(self, job: Job) -> None:
        self.interrupt(job)
        self._remotes.pop(id(job), None)

    def environment(self) -> dict[str, Any]:
        """One judge's, with the confinement that holds on every node."""
        nodes: dict[str, dict[str, int]] = {}
        for placement in sorted(self.actors.in_service(), key=lambda placement: placement.node.name):
            counts = nodes.setdefault(placement.node.name, {"cores": 0, "gpus": 0})
            counts["cores"] += placement.cpus
            counts["gpus"] += placement.on_gpu
        with self._lock:
            return self._first | {
                "device": "cuda" if self._first["gpu"] else "cpu",
                "cores": sum(counts["cores"] for counts in nodes.values()),
                "ray": self._address,
                "nodes": nodes,
                "confinement": dict(self._confinement),
                "notes": [*self._notes, *sorted(self.actors.notes.copy().values())],
            }

    def hear(self, environment: dict[str, Any]) -> None:
        """Takes in an actor's notes, and what its confinement lacks."""
        with self._lock:
            self._notes.update(dict.fromkeys(environment["notes"]))
            for name, value in environment["confinement"].items():
                known = self._confinement.get(name, value)
                is_list = isinstance(value, list)
                self._confinement[name] = (
                    [each for each in known if each in value] if is_list else min(known, value)
                )

    def close(self) -> None:
        self.cores.close()
        self.actors.close()

    def _on_change(self, placement: Placement) -> None:
        if not placement.on_gpu:
            self.cores.update_builder(placement)
        if placement.out:
            return
        self.hear(placement.environment)
        self._names[placement.name] += 1  # the scheduler may still hold the runner that this one replaces
        again = f" ({self._names[placement.name]})" if self._names[placement.name] > 1 else ""
        self._add(RayRunner(placement.name + again, placement, self))


class RayRunner:
    """One call a job. It carries the bundles of the upcoming jobs, so the next call has little to bring."""

    capacity = 1
    needs_quiet = False  # `Cores` sees to that, a node at a time

    def __init__(self, name: str, placement: Placement, executor: RayExecutor) -> None:
        self.name, self.kind = name, "cuda" if placement.on_gpu else "cpu"
        self._placement = placement
        self._executor = executor
        self._has_bundles: set[int] = set()
        self._has_runtimes: set[str] = set()

    def judge(self, job: Job, upcoming: Sequence[Job]) -> Iterator[Outcome]:
        placement, executor = self._placement, self._executor
        turn = executor.cores.judging_on_gpu if placement.on_gpu else executor.cores.judging_on_cpu
        has_begun = False
        try:
            with turn(placement.node):
                bundles, runtimes = self._load([job, *upcoming])
                if job.abandoned:
                    return
                for item in placement.actor.stream(
                    "judge", [case.name for case in job.cases], bundles, runtimes
                ):
                    if item is None:
                        has_begun, self._has_bundles = True, set(list(bundles)[1:])
                        self._has_runtimes.update(runtimes)
                    elif isinstance(item, Outcome):
                        yield executor.review(job, item)
                    else:
                        executor.hear(item)
        except ActorLost as loss:
            executor.actors.lose(placement, loss, for_good=isinstance(loss.cause, RunnerLost))
            raise (RunnerLost if has_begun else RunnerAbsent)(str(loss)) from None
        executor.remote(job).holders.discard(placement.actor)
        executor.actors.did_well(placement)

    def _load(self, jobs: Sequence[Job]) -> tuple[dict[int, bytes | None], dict[str, bytes]]:
        """What the actor lacks of these jobs."""
        bundles, runtimes = {}, {}
        for remote in filter(None, map(self._executor.built, jobs)):
            if not remote.built:  # an upcoming job that another runner has sent back
                continue
            remote.holders.add(self._placement.actor)
            bundles[remote.number] = None if remote.number in self._has_bundles else remote.built.bundle
            for name in remote.built.runtimes.keys() - self._has_runtimes:
                runtimes[name] = self._executor.runtimes[name]
        return bundles, runtimes
