"""A run that has been opened, and is yet to be carried out."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from harness.core.errors import KernelgaugeError, MachineError
from harness.core.profile import Profile
from harness.core.records import Candidate
from harness.core.result import Result
from harness.evaluator import pipeline, profiling
from harness.evaluator.events import Event
from harness.formats.workspace import Workspace
from harness.results.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    """Candidates, and the locked folder that their results go to."""

    workspace: Workspace
    candidates: list[Candidate]
    folder: RunFolder
    resumed: bool = False

    def results(self) -> list[Result]:
        """In the order of the candidates and their cases, with logs that open from any folder."""
        keys = ((c.problem.name, c.name, case.name) for c in self.candidates for case in c.problem.cases)
        places = {key: place for place, key in enumerate(keys)}
        rows = sorted(self.folder.results(), key=lambda row: places.get(row.key, len(places)))
        return [replace(row, log=row.log and str(self.folder.path / row.log)) for row in rows]

    def execute(self, on_event: Callable[[Event], None], warm: pipeline.Warm | None = None) -> None:
        with self.closing():
            pipeline.run(self.candidates, self.workspace.settings, self.folder, on_event, warm)

    def profile(
        self, on_event: Callable[[Event], None], ncu: bool
    ) -> tuple[list[Profile], MachineError | None]:
        with self.closing():
            return profiling.run(self.candidates[0], self.workspace.settings, self.folder, on_event, ncu)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """However the block ends, the finished rows are kept and the folder is unlocked."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, KernelgaugeError) and not self.resumed and len(self.folder) == 0:
                self.folder.discard()
            else:
                with contextlib.suppress(KernelgaugeError):  # the first error is the one to tell
                    self.folder.close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        self.folder.close("finished")
