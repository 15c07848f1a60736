"""A solution of SOL-ExecBench or FlashInfer Trace: JSON that holds its files and names its entry point."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from harness.core.definitions import Solution
from harness.core.errors import UsageError
from harness.core.text import MAX_SOURCE_BYTES, read_text, shown
from harness.formats.answers import SUFFIXES
from harness.formats.base import Code, Format, Sample
from harness.formats.folders import in_order
from harness.formats.generated import checked, files_below, parse_json

# Published solutions name the standard of their torch. Each torch sets its own, and a newer one refuses this.
_OLD_STANDARD = "-std=c++17"
_DEFINITION = re.compile(r'"definition"\s*:\s*"([^"\\]+)"')
# One line, since a row's `line` would be taken for one of the JSON.
_STUB = (
    "from harness.runtime.sets.solution import load; "
    "run = load(__file__, {sources!r}, {entry_point!r}, {takes_destinations!r}, {flags!r}, {for_torch})\n"
)


class _SolutionJson(Format):
    def is_candidate(self, path: Path) -> bool:
        """A flawed one too, so that it gets a row that says why."""
        if path.suffix.lower() != ".json" or os.path.getsize(path) > MAX_SOURCE_BYTES:
            return False
        return '"entry_point"' in (text := read_text(path)) and '"sources"' in text

    def read_code(self, path: Path, offset: int | None, draft: int | None, name: str) -> Code | None:
        if path.suffix.lower() != ".json" or offset is not None:
            return None
        solution = _read(path)
        spec, sources = solution.spec, _files(solution, path)
        # FlashInfer Trace names a language, and binds through TVM-FFI unless it is told otherwise.
        for_torch = (spec.binding or spec.language) in (None, "torch")
        flags = (options := spec.compile_options) and {
            "extra_cflags": [each for each in options.cflags if each != _OLD_STANDARD],
            "extra_cuda_cflags": [each for each in options.cuda_cflags if each != _OLD_STANDARD],
            "extra_ldflags": options.ld_flags,
        }
        return Code(
            _STUB.format(
                sources=sources,
                entry_point=spec.entry_point,
                takes_destinations=spec.destination_passing_style,
                flags=flags or {},
                for_torch=for_torch,
            ),
            backend=_backend(sources),
        )

    def samples(self, path: Path) -> list[Sample] | None:
        if path.is_dir():
            found = by_definition(path)
        else:
            found = {_definition_of(path): [path]} if self.is_candidate(path) else {}
        numbered = ((name, *each) for name, files in found.items() for each in enumerate(files))
        return [Sample(name, number, file, str(file)) for name, number, file in numbered] or None


FORMAT = _SolutionJson()


def by_definition(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in filter(FORMAT.is_candidate, in_order(files_below(folder, "*.json"))):
        found[_definition_of(path)].append(path)
    return found


def _definition_of(path: Path) -> str:
    """A flawed file that still names it gets a row, and does not hold up the others."""
    try:
        return _read(path).definition
    except UsageError:
        if found := _DEFINITION.search(read_text(path)):
            return found[1]
        raise


def name_of(path: Path) -> str | None:
    """The one by which the set knows it. None for a file of another kind, or one that cannot be read now."""
    try:
        return _read(path).name if path.suffix.lower() == ".json" else None
    except UsageError:
        return None


def files_of(path: Path) -> list[Path]:
    """Where its sources would lie beside it, and the answer that it was made from."""
    try:
        sources = _read(path).sources if path.suffix.lower() == ".json" else []
    except UsageError:
        sources = []
    return [*(path.parent / each.path for each in sources), *map(path.with_suffix, (".py", *SUFFIXES))]


def _backend(names: Iterable[str]) -> str | None:
    suffixes = {PurePosixPath(name).suffix for name in names}
    return None if ".py" in suffixes else "cuda" if ".cu" in suffixes else "cpp"


def _read(path: Path) -> Solution:
    return checked(parse_json(read_text(path), path), Solution, path)


def _files(solution: Solution, path: Path) -> dict[str, str]:
    files: dict[PurePosixPath, str] = {}
    for source in solution.sources:
        name = PurePosixPath(source.path)
        if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in source.path:
            hint = "Give a relative path without `..`."
            raise UsageError(f"{path}: the source path {shown(source.path)} leaves its folder.", hint)
        if name in files:
            raise UsageError(f"{path}: two sources have the path {shown(source.path)}.", "Keep one.")
        if source.content is None and not os.path.isfile(path.parent / name):
            message = f"{path}: the source {shown(source.path)} has no `content`, and no file lies beside it."
            raise UsageError(message, "Give one of them.")
        files[name] = source.content or ""
    for name in files:
        if clash := next((each for each in name.parents if each in files), None):
            raise UsageError(f"{path}: the source path {shown(str(clash))} is also a folder.", "Rename one.")
    if PurePosixPath(entry := solution.spec.entry_point.split("::")[0]) not in files:
        raise UsageError(
            f"{path}: `entry_point` names {shown(str(entry))}, which is not in `sources`.", "Add it."
        )
    return {str(name): text for name, text in files.items()}
