"""The build stage: makes a dry run of a candidate away from the GPU, and decides where it is judged."""

import contextlib
import re
import time

from harness.core.records import digest
from harness.core.result import Finding, Status
from harness.core.text import printable
from harness.evaluator.job import Job
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.languages import LANGUAGES
from harness.languages.cuda.builder import needs_cpu
from harness.protocol.link import WorkerLink
from harness.protocol.worker import DryCall, DryCalled

# These do not depend on a GPU being there.
_CERTAIN = (
    *("syntax_error", "import_error", "missing_language"),
    *("deadline", "build_timeout", "disk_limit", "process_limit"),
)
_FROM_A_BUILD = (Status.COMPILE_ERROR, Status.SKIPPED)
_WITHOUT_ITS_GPU = (Status.RUNTIME_ERROR, Status.CRASH, Status.TORCH_ONLY)
_CUDA_IS_ABSENT = re.compile("no NVIDIA driver|driver version is insufficient|No CUDA GPUs|no CUDA-capable")


def prepare(job: Job, session: Session) -> None:
    job.device = "cuda" if session.gpu else "cpu"
    if not all(case.unmet for case in job.cases):
        _build(job, session)
    for case in job.cases:
        if case.unmet:
            job.settled[case.name] = Finding(Status.SKIPPED, "unmet_need", printable(case.unmet))


def _build(job: Job, session: Session) -> None:
    if fault := job.candidate.problem.fault:
        job.settled = {}
        job.settle_all(Finding(Status.PROBLEM_ERROR, "reference_failed", fault, phase="reference"))
    if job.settled or job.purpose == "audit":
        return
    assign_kernel_folder(job, session)
    if job.candidate.problem.is_script:  # it takes no inputs that could be given without values
        job.interpreted = not session.gpu and bool(job.interpreter)
        return
    if "_inductor" in job.source or "torch.compile" in job.source:  # a guess that changes no row
        session.keep_inductor_bytecode()
    with contextlib.closing(Worker(session, job, "meta")) as worker:
        calls = _DryRun(job, session, worker).run()
    _place(job, session, calls)


def assign_kernel_folder(job: Job, session: Session) -> None:
    """Without one, its kernels are compiled again in each worker."""
    if any(language.fills_cache_for(module) for language in LANGUAGES for module in job.imports):
        job.kernel_folder = session.kernel_folder(digest(job.source_hash))


def without_gpu(job: Job, session: Session, status: Status, message: str | None) -> Finding | None:
    """What a row becomes that went wrong on the CPU, if the candidate or its language needs a GPU."""
    needy = [language.title for language in job.kernel_languages if not language.has_interpreter]
    if status is Status.RUNTIME_ERROR and _CUDA_IS_ABSENT.search(message or ""):
        needy.append("a call to CUDA")
    if session.gpu or not needy or status not in _WITHOUT_ITS_GPU:
        return None
    return Finding(
        Status.SKIPPED, "no_gpu", f"{needy[0]} needs a GPU, and none is in use; without: {message}"
    )


class _DryRun:
    """Imports the candidate and calls it on tensors without values, so that all that it needs is compiled."""

    def __init__(self, job: Job, session: Session, worker: Worker) -> None:
        self._job = job
        self._session = session
        self._worker = worker
        self._link: WorkerLink | None = None
        self._calls: dict[str, DryCalled] = {}

    def run(self) -> dict[str, DryCalled]:
        """Settles the cases whose outcome is final. Returns the calls that were made, by their case."""
        job, worker = self._job, self._worker
        try:
            worker.await_ready()
            self._link = link = worker.link()
            link.allow(job.candidate.problem.settings.timeout)
            loaded = link.ask("import", job.load_request(self._session))
            self._note_languages(loaded.languages)
            compiles_on_launch = bool(job.languages) and all(
                each.builds_ahead for each in job.kernel_languages
            )
            if compiles_on_launch or loaded.builds_late or job.needs_absent_gpu(self._session):
                self._call_each_case(link)
            if exceeded := worker.check_limits():
                raise exceeded
        except Finding as finding:
            if final := self._final(finding):
                job.settle_all(final)
        return self._calls

    def _call_each_case(self, link: WorkerLink) -> None:
        job = self._job
        started, compiled_before = time.monotonic(), _cached_kernels(job)
        for case in job.cases:
            link.allow(job.candidate.problem.settings.timeout)
            try:
                self._calls[case.name] = called = link.ask("build", DryCall(job.setup(case, "meta")))
                self._note_languages(called.languages)
            except Finding as finding:
                if finding.reason == "build_timeout":  # it would only hold the GPU for as long again
                    raise
                is_never_judged = finding.reason == "exception" and job.needs_absent_gpu(self._session)
                if finding.status not in _FROM_A_BUILD and not is_never_judged:
                    break  # the judge's worker will show whether it is real
                if final := self._final(finding):
                    job.settled[case.name] = final
        if compiled := _cached_kernels(job):
            job.ahead_s, job.ahead_was_cached = time.monotonic() - started, compiled == compiled_before

    def _note_languages(self, names: list[str]) -> None:
        self._job.languages = [language.name for language in LANGUAGES if language.name in names]

    def _final(self, finding: Finding) -> Finding | None:
        """What a failure here means for the row. None if the judge has to find out."""
        job, session = self._job, self._session
        finding = job.blame(self._worker.explain(finding))
        if finding.reason in _CERTAIN or finding.status is Status.HARNESS_ERROR:
            return finding
        if finding.status not in _FROM_A_BUILD or finding.reason in ("declined", "broken_language"):
            return finding if job.needs_absent_gpu(session) else None
        if not (self._link and self._link.failure and self._link.failure.may_differ):
            return finding
        if session.gpu:
            job.builds = [build for build in job.builds if not build.reply.error]  # it will ask again
            return None
        if finding.status is Status.SKIPPED:
            return finding
        message = f"it asks about the GPU, and none is in use; for a made-up one: {finding.message}"
        return Finding(Status.SKIPPED, "no_gpu", message, **finding.details)


def _cached_kernels(job: Job) -> int:
    return sum(1 for _ in job.kernel_folder.glob("*/*.cubin")) if job.kernel_folder else 0


def _place(job: Job, session: Session, calls: dict[str, DryCalled]) -> None:
    """C++ that reads tensors on the host runs on the CPU. With no GPU, each row does what it can."""
    if needs_cpu(job.builds) and not job.languages:
        job.device = "cpu"
    elif job.needs_absent_gpu(session):
        failed = [build.fault for build in job.builds if build.fault]
        job.settle_all(failed[0] if failed else _caught_error(job) or _built(session))
    elif not session.gpu and job.interpreter:
        job.interpreted = True
        job.compiled_cases = {name for name, call in calls.items() if call.finished and call.kernels}
        for name, call in calls.items():
            if call.elements > job.candidate.problem.settings.interpreter_max_elements:
                job.settled.setdefault(name, _too_large(job, name, call.elements))


def _caught_error(job: Job) -> Finding | None:
    """A file that catches the error of its only CUDA build has not been built."""
    errors = [build.reply.error for build in job.builds if build.kind == "cuda"]
    return errors[0].to_finding() if errors[0] and all(errors) else None


def _built(session: Session) -> Finding:
    message = "compiled for sm_{}{}; there is no GPU to run it on".format(*session.capability)
    return Finding(Status.BUILT, "no_gpu", message)


def _too_large(job: Job, case: str, elements: int) -> Finding:
    why = f"there is no GPU, and {elements} elements are too many for {job.interpreter}"
    if case in job.compiled_cases:
        return Finding(Status.BUILT, "no_gpu", f"compiled; {why}")
    return Finding(Status.SKIPPED, "no_gpu", f"{why}; raise interpreter_max_elements to try")
