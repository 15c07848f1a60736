"""The inputs that a candidate is tried on."""

from dataclasses import dataclass

from harness.core.settings import Settings


@dataclass(frozen=True)
class Trial:
    seed: int

    @property
    def label(self) -> str:
        return f"seed {self.seed}"


def own_trials(settings: Settings) -> list[Trial]:
    return [Trial(settings.seed + index) for index in range(settings.trials)]
