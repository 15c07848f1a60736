"""What --problems names: a KernelBench checkout, with level1/19_ReLU.py and so on, or another set."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.core import kernelbench
from harness.core.errors import UsageError

_LEVEL = re.compile(r"level_?(\d{1,9})", re.I)
_FILE = re.compile(r"(\d{1,9})_.*")
_RANGE = re.compile(r"(\d{1,9})(?:[-:](\d{1,9}))?")


@dataclass(frozen=True)
class Tree:
    """`levels` and `ids` choose among its problems, as in "1-10,19". Empty means all."""

    path: str
    levels: str = ""
    ids: str = ""

    @cached_property
    def references(self) -> dict[str, Path]:
        """The chosen problems, by name."""
        return self._of_other_sets or {name_of(path): path for path in self.chosen.values()}

    @cached_property
    def _of_other_sets(self) -> dict[str, Path]:
        """Problems that share a name go by their folders."""
        root, names = Path(os.path.abspath(self.path)), self._own_names
        if names and (self.levels or self.ids):
            raise UsageError(f"The problems in {self.path} have no numbers.", "Choose them by their names.")
        counts, found = Counter(names.values()), dict[str, Path]()
        for path, name in names.items():
            name = name if counts[name] == 1 else "_".join(path.relative_to(root).parent.parts) or name
            if found.setdefault(name, path) != path:
                raise UsageError(f"{found[name]} and {path} are both the problem '{name}'.", "Rename one.")
        return dict(sorted(found.items()))

    @cached_property
    def _own_names(self) -> dict[Path, str]:
        from harness.formats import FORMATS  # which imports this

        formats, root = () if self.files else FORMATS, Path(os.path.abspath(self.path))
        return {path: each.problem_name(path) for each in formats for path in each.collection(root)}

    def namesakes(self, name: str) -> list[str]:
        """The problems that their own files call `name`."""
        return [each for each, path in self._of_other_sets.items() if self._own_names[path] == name]

    @cached_property
    def files(self) -> dict[tuple[int, int], Path]:
        """Every problem of KernelBench, by level and number."""
        root = Path(os.path.abspath(self.path))
        found: dict[tuple[int, int], Path] = {}
        for pattern in ("*.py", "*/*.py", "KernelBench/*/*.py"):
            for path in sorted(root.glob(pattern)):
                if (place := numbered_file(path)) and found.setdefault(place, path) != path:
                    raise UsageError(f"{found[place]} and {path} have the same number.", "Keep one of them.")
            if found:
                return dict(sorted(found.items()))
        return {}

    @cached_property
    def chosen(self) -> dict[tuple[int, int], Path]:
        if self._of_other_sets:
            return {}
        hint = "Name a KernelBench checkout, one level's folder, or a folder of another set's problems."
        if os.path.isfile(self.path):
            raise UsageError(f"--problems {self.path} is a file.", f"{hint} --problem-ids chooses in it.")
        if not self.files:
            raise UsageError(
                f"--problems {self.path} holds nothing like level1/19_ReLU.py or a task.yml.", hint
            )
        chosen = {place: path for place, path in self.files.items() if self.selects(place)}
        if not chosen:
            have = ", ".join(map(str, sorted({level for level, _ in self.files})))
            raise UsageError(
                f"No problem in {self.path} matches --level and --problem-ids.", f"Its levels are {have}."
            )
        return chosen

    def place_of(self, name: str, where: str) -> tuple[int, int] | None:
        """For 19 or 19_ReLU, which name no level."""
        if not (self.files and (found := re.fullmatch(r"(\d{1,9})(_.*)?", name))):
            return None
        titled = [place for place, path in self.files.items() if path.stem.lower() == name.lower()]
        levels = {level for level, _ in self.chosen}
        if len(titled) == 1:
            return titled[0]
        if len(levels) != 1:
            raise UsageError(f"{where} does not say which level its problem is of.", "Give one with --level.")
        return levels.pop(), int(found[1])

    def selects(self, place: tuple[int, int]) -> bool:
        """Naming one level's folder chooses that level."""
        one_level = _LEVEL.fullmatch(os.path.basename(os.path.abspath(self.path)))
        if one_level and int(one_level[1]) != place[0]:
            return False
        levels, ids = self._ranges
        return _within(place[0], levels) and _within(place[1], ids)

    @cached_property
    def _ranges(self) -> tuple[list[range], list[range]]:
        return _read_ranges(self.levels, "--level"), _read_ranges(self.ids, "--problem-ids")


def numbered_file(path: Path) -> tuple[int, int] | None:
    level, number = _LEVEL.fullmatch(path.parent.name), _FILE.fullmatch(path.stem)
    return (int(level[1]), int(number[1])) if level and number else None


def name_of(reference: Path) -> str:
    """A problem's name, from the path of its reference."""
    if place := numbered_file(reference):
        return kernelbench.problem_name(place[0], reference.stem)
    return reference.parent.name if reference.name == "reference.py" else reference.stem


def _read_ranges(text: str, option: str) -> list[range]:
    ranges = []
    for part in filter(None, re.split("[,;]", text.replace(" ", ""))):
        if not (found := _RANGE.fullmatch(part)) or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(f"{option} cannot be '{text}'.", "Give numbers and ranges, such as 1-3,19.")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranges


def _within(number: int, ranges: list[range]) -> bool:
    return not ranges or any(number in each for each in ranges)
