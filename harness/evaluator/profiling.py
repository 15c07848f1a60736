"""Judges one candidate as a run does, and finds out what its calls do on the GPU."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import replace

from harness.core.errors import MachineError, UsageError
from harness.core.profile import Profile
from harness.core.records import Candidate
from harness.core.result import Finding, Status
from harness.core.settings import Settings
from harness.evaluator import ncu
from harness.evaluator.evaluator import Evaluator
from harness.evaluator.events import Event, Planned
from harness.evaluator.job import read_into
from harness.evaluator.profiled_job import ProfiledJob
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.protocol.link import shown_notes
from harness.protocol.worker import ListKernels
from harness.results.run_folder import RunFolder, safe_name

_NOT_BUILT = (Status.COMPILE_ERROR, Status.SKIPPED, Status.PROBLEM_ERROR, Status.HARNESS_ERROR)
_NO_GPU = "with no GPU there are no kernel times, no bound and no trace"
_SET_AT_LAUNCH = "a CUDA kernel's grid, block and dynamic shared memory are known only from its launch"


def run(
    candidate: Candidate,
    settings: Settings,
    folder: RunFolder,
    on_event: Callable[[Event], None],
    use_ncu: bool,
) -> tuple[list[Profile], MachineError | None]:
    """A profile for each case, and why Nsight Compute's counters are missing from some, if they are."""
    job = read_into(ProfiledJob(candidate, list(candidate.problem.cases)))
    with Evaluator(replace(settings, ray=None), job.expected_languages) as evaluator:
        session = evaluator.session
        assert session
        if use_ncu:
            job.ncu = ncu.find_ncu(session.toolchain.cuda_home)
            if not session.gpu:
                raise UsageError("--ncu needs a GPU, and none is in use.", "Run on a GPU, or leave it out.")
        folder.write_environment(environment := session.environment())
        on_event(Planned(len(job.cases), 0, environment))
        evaluator.tell_of_one_time_build(on_event)
        evaluator.run([job], folder, on_event)
        profiles = [Profile(result) for result in folder.results()]
        for profile in profiles:
            _add_recording(profile, job, session)
            _add_counters(profile, job, folder)
        _add_compiled([each for each in profiles if not each.recording], job, session)
        folder.write_environment(now := session.environment())
        for profile in profiles:
            profile.notes += [note for note in now["notes"] if note not in environment["notes"]]
    return profiles, job.ncu_failure


def _add_recording(profile: Profile, job: ProfiledJob, session: Session) -> None:
    result = profile.result
    if result.status.may_be_timed and (recorded := job.recorded(result.case)):
        profile.recording = recorded.recording
        profile.notes += recorded.notes
    elif result.status in _NOT_BUILT:
        return
    elif result.backend == "cpp" and job.device == "cpu":
        profile.notes.append("it runs on the CPU, so it has no GPU kernels to list")
    elif not session.gpu:
        profile.notes.append(_NO_GPU)
    else:
        profile.notes.append("only a call with right results is timed and traced")


def _add_counters(profile: Profile, job: ProfiledJob, folder: RunFolder) -> None:
    if not job.ncu or not (report := job.ncu_reports.get(profile.result.case)):
        return
    profile.ncu_report = folder.path / f"{safe_name(profile.result.case)}.ncu-rep"
    shutil.move(report, profile.ncu_report)
    launches = profile.recording.timed.launches if profile.recording else []
    try:
        names = {each.symbol: each.name for each in launches}
        profile.counters = ncu.read_counters(job.ncu, profile.ncu_report, names)
    except MachineError as error:
        job.ncu_failure = job.ncu_failure or error
    if sum(each.kind == "kernel" for each in launches) > ncu.MAX_KERNELS:
        profile.notes.append(f"Nsight Compute counts only the first {ncu.MAX_KERNELS} kernels of a call")


def _add_compiled(profiles: list[Profile], job: ProfiledJob, session: Session) -> None:
    """Asks a worker with no GPU for what the machine code alone tells."""
    profiles = [each for each in profiles if each.result.status not in _NOT_BUILT]
    builds = [build.reply for build in job.builds if build.kind == "cuda" and not build.reply.error]
    launches = any(language.builds_ahead for language in job.kernel_languages)
    if not profiles or not (builds or launches):
        return
    libraries = list(dict.fromkeys(reply.library for reply in builds if reply.library))
    cases = {case.name: case for case in job.candidate.problem.cases}
    with contextlib.closing(Worker(session, job, "cpu")) as worker:
        try:
            worker.await_ready()
            link = worker.link()
            for profile in profiles:
                link.allow(job.candidate.problem.settings.timeout)
                setup = job.setup(cases[profile.result.case], "meta") if launches else None
                delivered = [worker.deliver(library) for library in libraries]
                reply = link.ask("build", ListKernels(job.load_request(session), delivered, setup))
                profile.compiled = list(reply.launches)
                profile.notes += shown_notes(reply.notes)
                if builds:
                    unlinked = "its CUDA kernels are not listed: a torch built without CUDA cannot link them"
                    profile.notes.append(_SET_AT_LAUNCH if libraries else unlinked)
        except Finding as error:
            for profile in (each for each in profiles if not each.compiled):
                profile.notes.append(f"its compiled kernels could not be listed: {error}")
