"""One candidate on its way through the evaluator."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec

from harness.core.errors import UsageError
from harness.core.kernelbench import PROTOCOL
from harness.core.reads import Reads, merge
from harness.core.records import Candidate, Case
from harness.core.result import Finding, Status
from harness.evaluator.session import Session
from harness.formats.backend import guess_backend, name_backend
from harness.formats.helpers import read_solution
from harness.languages import Language, languages_among, named
from harness.languages.cuda.builder import Build, Builder
from harness.languages.cuda.request import read_request
from harness.protocol.builds import BuildReply, BuildRequest
from harness.protocol.judge import Attempt, Purpose, Verdict
from harness.protocol.worker import CaseSetup, Load
from harness.system.processes import Child
from harness.system.readable import Readable
from harness.system.seals import remove


@dataclass
class Job:
    """`settled` holds the cases, by name, whose outcome is known without the judge."""

    purpose: ClassVar[Purpose] = "judge"

    candidate: Candidate
    cases: list[Case]
    source: str = ""
    source_hash: str | None = None
    root: Path | None = None  # the workspace, as the candidate sees it
    imports: frozenset[str] = frozenset()  # by its syntax, so they decide only what is made ready for it
    warning: str | None = None
    kernel_folder: Path | None = None
    inductor_folder: Path | None = None  # while it is judged, so that only its first worker compiles
    languages: list[str] | None = None  # that it imported when it ran
    device: str = "cpu"
    interpreted: bool = False
    builds: list[Build] = field(default_factory=list)
    compiled: list[tuple[str, str]] = field(default_factory=list)  # names and texts, for the sanitizer
    ahead_s: float | None = None  # the time in which its languages compiled ahead
    ahead_was_cached: bool = False
    compiled_cases: set[str] = field(default_factory=set)  # those whose kernels all compiled ahead
    settled: dict[str, Finding] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by case, for a profile or an audit
    attempts: dict[str, Attempt] = field(default_factory=dict)  # by case, where the first one failed
    log: list[str] = field(default_factory=list)
    others: frozenset[Path] = frozenset()  # the run's candidates that their text does not show to be such
    reads: Reads = field(default_factory=dict)
    problem_reads: Reads = field(default_factory=dict)
    narrows_reads: bool = False  # they are to be followed and copied, so one too many does harm
    abandoned: bool = False
    workers: list[Child] = field(default_factory=list)

    @property
    def needs_judge(self) -> bool:
        return any(case.name not in self.settled for case in self.cases)

    @property
    def backend(self) -> str:
        kinds = [*(build.kind for build in self.builds), *(self.languages or ())]
        return name_backend(kinds) if kinds or self.languages is not None else guess_backend(self.source)

    @property
    def expected_languages(self) -> set[str]:
        return languages_among(self.imports)

    @property
    def build_path(self) -> str | None:
        """The slowest path that anything in the file took."""
        paths = {build.path for build in self.builds}
        if self.ahead_s is not None and not self.builds:
            paths.add("cached" if self.ahead_was_cached else "stock")
        return next((path for path in ("stock", "fast", "cached") if path in paths), None)

    @property
    def build_s(self) -> float | None:
        return sum(build.seconds for build in self.builds) + (self.ahead_s or 0) if self.build_path else None

    def identity(self) -> dict[str, Any]:
        """The fields that all its rows share, wherever they were made."""
        candidate = self.candidate
        return {
            "problem": candidate.problem.name,
            "solution": candidate.name,
            "backend": self.backend,
            "protocol": candidate.problem.settings.protocol,
            "role": candidate.role,
            "file": str(candidate.path),
            "source_hash": self.source_hash,
            "problem_hash": candidate.problem.content_hash,
        }

    def drop_inductor_folder(self) -> None:
        folder, self.inductor_folder = self.inductor_folder, None
        if folder:
            remove(folder)

    def needs_absent_gpu(self, session: Session) -> bool:
        return not session.gpu and any(build.kind == "cuda" for build in self.builds)

    @property
    def kernel_languages(self) -> list[Language]:
        """Those that it imported, or that it is expected to if it has not run yet."""
        names = self.expected_languages if self.languages is None else self.languages
        return [named(name) for name in sorted(names)]

    @property
    def interpreter(self) -> str | None:
        """What can run its kernels on the CPU, for messages."""
        return next(
            (f"{each.title}'s interpreter" for each in self.kernel_languages if each.has_interpreter), None
        )

    def abandon(self) -> None:
        """Kills its workers, and it gives no more rows. Safe from any thread."""
        self.abandoned = True
        for worker in list(self.workers):
            worker.kill()

    def settle_all(self, finding: Finding) -> None:
        self.settled = {case.name: finding for case in self.cases} | self.settled

    def build(self, builder: Builder, request: BuildRequest, readable: Readable) -> BuildReply:
        """Answers a worker that calls load_inline."""
        if self.candidate.problem.settings.sanitize:
            request = self._with_line_info(request)
        build = builder.build(request, self.source, readable)
        self.reads = merge(self.reads, build.reads)
        self.builds.append(build)
        if build.log and build.log not in self.log:
            self.log.append(build.log)
        return build.reply

    def _with_line_info(self, request: BuildRequest) -> BuildRequest:
        """It leaves the machine code as it is, so one build serves the judge and the sanitizer."""
        try:
            wanted = read_request(request)
        except Finding:
            return request  # the builder refuses it
        files = [(source.name, source.text) for source in wanted.sources if source.is_cuda]
        self.compiled += [file for file in files if file not in self.compiled]
        return msgspec.structs.replace(request, cuda_cflags=(*request.cuda_cflags, b"-lineinfo"))

    def blame(self, finding: Finding) -> Finding:
        """A candidate is not at fault where the machine could not build it."""
        faults = [build.fault for build in self.builds if build.fault]
        return faults[0] if faults and finding.status is not Status.PROBLEM_ERROR else finding

    def load_request(self, session: Session, case: Case | None = None) -> Load:
        path, root = str(self.candidate.path), str(self.root) if self.root else None
        gpu_name = session.gpu.name if session.gpu else None
        setup = self.setup(case or self.candidate.problem.cases[0], self.device)
        return Load(setup, path, self.source, root, self.interpreted, session.capability, gpu_name)

    def setup(self, case: Case, device: str) -> CaseSetup:
        problem = self.candidate.problem
        settings = problem.settings
        return CaseSetup(
            reference=str(problem.reference),
            variables=case.variables,
            dtype=case.dtype,
            device=device,
            seed=settings.seed,
            mode=settings.mode,
            draws=settings.draws,
            backward=settings.backward,
            source=problem.source,
            root=str(problem.root) if problem.root else None,
            lenient=settings.protocol == PROTOCOL,
            zeroes_outputs=problem.zeroes_outputs and settings.protocol == PROTOCOL,
            lends_modules=bool(problem.entry_point),
        )


J = TypeVar("J", bound=Job)


def read_job(candidate: Candidate) -> Job:
    return read_into(Job(candidate, list(candidate.problem.cases)))


def read_into(job: J) -> J:
    """A file that cannot be read gives a job that is settled already."""
    candidate = job.candidate
    job.root = candidate.problem.root
    try:
        solution = read_solution(candidate.path, candidate.offset, candidate.draft, candidate.function)
    except Finding as finding:
        job.settle_all(finding.with_traceback(None))
    except UsageError as error:
        job.settle_all(Finding(Status.COMPILE_ERROR, "unreadable", error.message, phase="import"))
    else:
        job.source, job.source_hash = solution.source, solution.source_hash
        job.imports, job.warning = solution.imports, solution.warning
    return job
