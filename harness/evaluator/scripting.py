"""Runs a script that checks itself. There is no reference and no judge, so it can never be `pass`."""

from typing import Any

from harness.core.records import Case
from harness.core.result import Finding, Status
from harness.evaluator.job import Job
from harness.evaluator.session import Session
from harness.evaluator.worker import Worker
from harness.protocol.worker import RunScript


def run_script(job: Job, case: Case, worker: Worker, session: Session) -> dict[str, Any]:
    settings = job.candidate.problem.settings
    try:
        worker.await_ready()
        link = worker.link()
        link.allow(settings.timeout)
        request = RunScript(job.load_request(session), case.variables, settings.seed)
        held = link.ask("check", request).held
        if exceeded := worker.check_limits():
            raise exceeded
    except Finding as raised:
        finding = job.blame(worker.explain(raised))
        if job.needs_absent_gpu(session) and finding.status in (Status.RUNTIME_ERROR, Status.CRASH):
            finding = Finding(Status.BUILT, "no_gpu", "compiled; there is no GPU to run it on")
        return finding.to_fields()
    where = f", in {job.interpreter}" if job.interpreted else ""
    if not held:
        return Finding(
            Status.INCORRECT, "self_check", f"run() says that its own check failed{where}"
        ).to_fields()
    message = f"run() says that its own check held{where}; kernelgauge has checked nothing"
    return {"status": Status.SELF_CHECKED.value, "message": message}
