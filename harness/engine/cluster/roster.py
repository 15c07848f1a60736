"""Keeps a builder on each node and a judge on each GPU, as nodes come and go."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from harness.core.errors import KernelgaugeError, MachineError, UsageError
from harness.core.settings import Settings
from harness.engine.cluster.actor import Actor, ActorLost, actor_class
from harness.engine.cluster.posts import Node, Post
from harness.engine.cluster.survey import Standard, choose_standard, release

PATIENCE_S = 120.0
MARK = "kernelgauge"  # where some nodes have this resource, the others are left alone
_STRAGGLERS_S = 5  # how long a start waits for more nodes once it has enough
_POLL_S = 0.5
_CLOSING_S = 10
_MOST_FAILURES = 5  # in a row, of one node's builder or of one of its judges
# Ray forgets a lost node's resources. This outlives a roster, as the service starts its pipeline again.
_marked_clusters: set[str] = set()


class Roster:
    """Thread-safe. `on_change` hears of a post when it opens, and when it is `out`."""

    def __init__(self, settings: Settings, expect_triton: bool, on_change: Callable[[Post], None]) -> None:
        self.notes: dict[str, str] = {}
        self._settings = settings
        self._expect_triton = expect_triton
        self._on_change = on_change
        self._class = actor_class()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._nodes: dict[str, Node] = {}
        self._posts: dict[tuple[str, int | None], Post] = {}
        self._failures: Counter[tuple[str, int | None]] = Counter()
        self._threads: list[threading.Thread] = []
        self._standard: Standard | None = None
        self._wants_gpus = settings.device != "cpu"

    def start(self) -> Post:
        """Returns once work can begin, with the judge whose environment stands for the run."""
        self._wants_gpus = self._wants_gpus and any(each["Resources"].get("GPU") for each in _usable_nodes())
        self._require_gpus("the Ray cluster has no GPU")
        self._look()
        self._spawn(self._watch)
        with self._changed:
            self._await(lambda post: bool(post.survey))
            self._standard = self._elect()
            self._changed.notify_all()
            self._await(lambda post: bool(post.environment))
            if ready := [post for post in self._judges() if post.environment and not post.out]:
                return min(ready, key=lambda post: post.name)
            raise self._no_start()

    def in_service(self) -> list[Post]:
        with self._changed:
            return [post for post in self._posts.values() if post.environment and not post.out]

    def did_well(self, post: Post) -> None:
        self._failures.pop((post.node.id, post.slot), None)

    def lose(self, post: Post, loss: ActorLost, for_good: bool = False) -> None:
        """A new actor takes its place, unless `for_good`: then this one stays, and keeps its GPU from use."""
        with self._changed:
            if post.out or self._closed.is_set():
                return
            post.out, post.failure = True, loss
            key = post.node.id, post.slot
            self._failures[key] = _MOST_FAILURES if for_good else self._failures[key] + 1
            if for_good:
                post.actor.tell("close")
            else:
                post.actor.kill(str(loss))
            self._on_change(post)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            posts = list(self._posts.values())
        try:
            closing = [post.actor.tell("close") for post in posts if post.environment and not post.out]
            if closing := [each for each in closing if each]:
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_S)
        finally:
            for post in posts:
                post.actor.kill("the run has ended")
        deadline = time.monotonic() + _CLOSING_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _judges(self) -> list[Post]:
        return [post for post in self._posts.values() if post.on_gpu == self._wants_gpus]

    def _await(self, is_ready: Callable[[Post], bool]) -> None:
        """Until all are ready or out; or, since Ray may have others waiting, a little after one judge is."""
        deadline = time.monotonic() + PATIENCE_S
        while not self._judges() or not all(post.out or is_ready(post) for post in self._posts.values()):
            if any(is_ready(post) and not post.out for post in self._judges()):
                deadline = min(deadline, time.monotonic() + _STRAGGLERS_S)
            if (left := deadline - time.monotonic()) <= 0:
                return
            self._changed.wait(left)

    def _elect(self) -> Standard:
        for post in self._posts.values():
            if post.failure and isinstance(post.failure.cause, ImportError):
                message = f"The node {post.node.name} cannot run kernelgauge {release()}: {post.failure}."
                raise MachineError(message, "Install the same kernelgauge on every node.")
        surveys = [post.survey for post in self._judges() if post.survey]
        if self._wants_gpus and surveys and not any(survey.gpus for survey in surveys):
            self._wants_gpus = False
            self._require_gpus("the NVIDIA driver shows none of the GPUs that Ray offers")
        voters = [
            (post.survey, post.cpus or 1)
            for post in self._judges()
            if post.survey and (post.survey.gpus or not post.on_gpu)
        ]
        if not voters:
            raise self._no_start()
        return choose_standard(voters, self._wants_gpus)

    def _require_gpus(self, why: str) -> None:
        if self._settings.device.startswith("cuda") and not self._wants_gpus:
            hint = "Start a node with a GPU first, or pass --device cpu."
            raise UsageError(f"--device {self._settings.device}: {why}.", hint)

    def _no_start(self) -> KernelgaugeError:
        for post in self._judges():
            if post.failure:
                cause = post.failure.cause
                kind = UsageError if isinstance(cause, UsageError) else MachineError
                hint = getattr(cause, "hint", "Run `kernelgauge doctor` there.")
                return kind(f"{post.name} did not start: {post.failure}", hint)
        wanted = "GPU" if self._wants_gpus else "CPU"
        message = f"No {wanted} of the Ray cluster became ready within {PATIENCE_S:g} s."
        return MachineError(message, "See what holds them with `ray status`.")

    def _spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_S):
            with contextlib.suppress(ray.exceptions.RayError):  # the head may answer the next time
                self._look()

    def _look(self) -> None:
        alive, free = {each["NodeID"]: each for each in _usable_nodes()}, available_resources_per_node()
        with self._changed:
            if self._closed.is_set():
                return
            for key, post in list(self._posts.items()):
                if key[0] not in alive:
                    self.lose(post, ActorLost("its node has left the cluster"))
                    del self._posts[key], self._failures[key]
            self._nodes = {id: node for id, node in self._nodes.items() if id in alive}
            for id, found in alive.items():
                node = self._nodes.get(id) or self._admit(found)
                cpus = int(free.get(id, found["Resources"]).get("CPU", 0))
                if cpus := min(cpus, self._settings.jobs or cpus):
                    self._fill(node, None, cpus)
                for slot in range(int(found["Resources"].get("GPU", 0)) if self._wants_gpus else 0):
                    self._fill(node, slot, 0)

    def _admit(self, found: dict[str, Any]) -> Node:
        id, name = found["NodeID"], found["NodeName"]
        name = found["NodeManagerHostname"] if name in ("", found["NodeManagerAddress"]) else name
        taken = any(node.name == name for node in self._nodes.values())
        return self._nodes.setdefault(id, Node(id, f"{name}-{id[:6]}" if taken else name))

    def _fill(self, node: Node, slot: int | None, cpus: int) -> None:
        key = node.id, slot
        if key not in self._posts or (
            self._posts[key].out and self._standard and self._failures[key] < _MOST_FAILURES
        ):
            post = Post(node, slot, cpus, Actor(self._class, node.id, cpus, int(slot is not None)))
            self._posts[key] = post
            self._spawn(self._bring_up, post)

    def _bring_up(self, post: Post) -> None:
        try:
            survey = post.actor.boot(release(), self._wants_gpus)
            with self._changed:
                post.survey, post.gpu = survey, survey.gpus[0] if post.on_gpu and survey.gpus else None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._standard or self._closed.is_set())
            if not (standard := self._standard):
                return
            if objection := standard.objection(survey, post.on_gpu):
                return self._refuse(post, ActorLost(objection))
            settings = replace(self._settings, jobs=post.cpus or self._settings.jobs)
            gpu = standard.own_gpu(survey) or standard.gpu
            environment = post.actor.call("open", settings, self._expect_triton, gpu, post.node.name)
        except ActorLost as loss:
            return self._refuse(post, loss) if loss.cause else self.lose(post, loss)
        with self._changed:
            if not post.out and not self._closed.is_set():
                post.environment = environment
                self._on_change(post)
                self._changed.notify_all()

    def _refuse(self, post: Post, why: ActorLost) -> None:
        """What is wrong with it would be wrong with the next actor too."""
        with self._changed:
            self.notes[post.name] = f"{post.name} is not used: {why}"
            self.lose(post, why)
            self._failures[post.node.id, post.slot] = _MOST_FAILURES


def _usable_nodes() -> list[dict[str, Any]]:
    alive = [each for each in ray.nodes() if each["Alive"]]
    marked = [each for each in alive if MARK in each["Resources"]]
    cluster = ray.get_runtime_context().gcs_address
    if marked:
        _marked_clusters.add(cluster)
    return marked if cluster in _marked_clusters else alive
