"""Decides, without compiling, whether a source means the same with the stand-in as with the real headers."""

import os
import re
from collections.abc import Iterator, Sequence, Set
from typing import Any

from harness.languages.cuda.fast.known_names import INCLUDE, PARTS_FILE, KnownNames, Meaning, Side
from harness.languages.cuda.fast.ops import operator_headers
from harness.languages.cuda.fast.scan import MACRO
from harness.languages.cuda.fast.source import Name, NeedsStock, Unit

_TORCH_NAMESPACES = ("at", "c10", "torch", "caffe2", "pybind11", "kg")
# Headers that add overloads or a definition to a name that another header has already declared.
_COMPLETING = ("math.h", "stdlib.h", "cmath", "algorithm")
_DEFINED_IN = {
    **dict.fromkeys(("stringstream", "ostringstream", "istringstream"), "sstream"),
    **dict.fromkeys(("fstream", "ofstream", "ifstream"), "fstream"),
    "ostream": "ostream",
    "istream": "istream",
}


class Admission:
    """A unit that may use the stand-in, and the `parts` to include for it. Raises NeedsStock otherwise.

    `generated` are the headers that ops.py writes for it, which include some parts themselves.
    """

    def __init__(
        self, unit: Unit, known_names: KnownNames, implicit: Sequence[str], operators: dict[str, Any]
    ) -> None:
        self.unit = unit
        self.known_names = known_names
        self.parts: list[str] = []
        self.generated = operator_headers(operators, unit.identifiers)
        self._incomplete = operators["incomplete"]
        headers = [*implicit, *unit.headers]
        self._real = known_names.real.files_of(headers)
        self._ours = known_names.ours.files_of(headers)
        text = "".join(
            text for name, text in self.generated.items() if known_names.ours.by_name.get(name) in self._ours
        )
        self._ours |= known_names.ours.files_of(re.findall(r"#include <(.*)>", text))
        self._operators = set(re.findall(r"(\w+)\(", text))
        self._check_macros_before_headers(implicit)
        if opened := unit.opened_namespaces.intersection(_TORCH_NAMESPACES):
            raise NeedsStock(f"{unit.name} adds to namespace {min(opened)}")
        # In the stock build torch's headers have read these before any of the user's macros is defined.
        for header in unit.headers:
            if unit.headers[header] and not (INCLUDE / header).is_file():
                self._add_if_real(header, known_names.real.files_of(_before(header, headers)))
        self._names = sorted(unit.names)
        self._supply_missing()
        self._refuse_extra()
        self._refuse_clashing_scopes()
        if self.parts and known_names.ours.by_name.get(PARTS_FILE) not in self._ours:
            raise NeedsStock(f"{unit.name} counts on torch's headers to include <{self.parts[0]}>")

    def find_unread(self, read: Sequence[str]) -> str | None:
        """A header that was counted on to declare names, but is not among those that the compiler `read`."""
        by_name = self.known_names.ours.by_name
        known = [header for header in self.unit.conditional_headers if header in by_name]
        if not known or not read:  # a compiler lists nothing after a missing file
            return None
        files = set(map(os.path.realpath, read))
        return next((header for header in known if by_name[header] not in files), None)

    def real_declares(self, name: Name) -> bool:
        return bool(self._real_meaning(name).files)

    def is_namespace(self, scope: str) -> bool:
        return bool(self._real_meaning(tuple(scope.split("::"))).namespaces)

    def lacks_anywhere(self, word: str) -> bool:
        """Whether only the stock build might find it, as written or by argument-dependent lookup."""
        for scope in [*self._scopes(self.known_names.real, self._real), *_TORCH_NAMESPACES, "std", MACRO]:
            real = self.known_names.real.look_up([scope], word, self._real)
            ours = self.known_names.ours.look_up([scope], word, self._ours)
            if real.files and not ours.files and not self._is_generated((word,), real):
                return True
        return False

    def has_every_overload(self, name: Name) -> bool:
        """Whether it is an operator that ops.py writes in full."""
        files = self._real_meaning(name).files
        whole = name[-1] in self._operators and name[-1] not in self._incomplete
        return whole and bool(files) and all(map(_declares_operators, files))

    def lacks_standard_overloads(self, word: str) -> bool:
        return not self._real_meaning(("std", word)).files <= self._ours

    def _real_meaning(self, name: Name) -> Meaning:
        return self._resolve(self.known_names.real, self._real, name, [""])[1]

    def _check_macros_before_headers(self, implicit: Sequence[str]) -> None:
        """`#define N 8` breaks a later header that has a parameter N, and the two sides' words differ."""
        real = self.known_names.real
        read = real.files_of(implicit)
        for header, macros in self.unit.headers.items():
            if (INCLUDE / header).is_file() and real.by_name.get(header) not in read:
                check_macros(sorted(macros), self.known_names, f"defined before <{header}>")
            read |= real.files_of([header])

    def _supply_missing(self) -> None:
        for name, real, ours in self._pairs():
            if real.files and not ours.files and not self._is_generated(name, real):
                self._supply(name, real)
            if real.files and not real.namespaces and (len(name) == 1 or name[0] == "std"):
                self._complete(name, real)

    def _refuse_extra(self) -> None:
        for name, real, ours in self._pairs():
            if ours.files and not real.files:
                raise NeedsStock(
                    f"{self.unit.name} names {'::'.join(name)}, which only the stand-in declares"
                )

    def _refuse_clashing_scopes(self) -> None:
        """After `using namespace torch`, a source's own `detail::x` clashes with torch's `detail`."""
        real, ours = self.known_names.real, self.known_names.ours
        real_scopes, our_scopes = self._scopes(real, self._real), self._scopes(ours, self._ours)
        for name in self._names:
            brought_in = real.look_up(real_scopes, name[0], self._real).namespaces - {name[0]}
            is_own = brought_in and not self._resolve(real, self._real, name, real_scopes)[1].files
            if is_own and not ours.look_up(our_scopes, name[0], self._ours).namespaces >= brought_in:
                raise NeedsStock(
                    f"{self.unit.name} names {'::'.join(name)}, which {min(brought_in)} may hide"
                )

    def _pairs(self) -> Iterator[tuple[Name, Meaning, Meaning]]:
        """Each name as far as the real headers' namespaces lead, and what both sides make of it."""
        real, ours = self.known_names.real, self.known_names.ours
        for word in sorted(self.unit.identifiers - self.unit.own_macros):
            yield (word,), real.look_up([MACRO], word, self._real), ours.look_up([MACRO], word, self._ours)
        real_scopes, our_scopes = self._scopes(real, self._real), self._scopes(ours, self._ours)
        for written in self._names:
            name, meaning = self._resolve(real, self._real, written, real_scopes)
            reached, ours_too = self._resolve(ours, self._ours, name, our_scopes)
            yield name, meaning, ours_too if reached == name else Meaning(frozenset())

    def _scopes(self, side: Side, files: Set[str]) -> list[str]:
        scopes = [""]
        for name in self.unit.used_namespaces:
            scopes += self._resolve(side, files, name, scopes)[1].namespaces
        return scopes

    def _resolve(
        self, side: Side, files: Set[str], name: Name, scopes: Sequence[str]
    ) -> tuple[Name, Meaning]:
        if name and name[0] in self.unit.aliases:
            name = self.unit.aliases[name[0]] + name[1:]
        meaning = Meaning(frozenset(), frozenset(scopes))
        for length, word in enumerate(name, 1):
            meaning = side.look_up(meaning.namespaces, word, files)
            if not meaning.namespaces:
                return name[:length], meaning
        return name, meaning

    def _is_generated(self, name: Name, real: Meaning) -> bool:
        generated = any(map(_declares_operators, real.files))
        return generated and name[-1] in self._operators and set(name[:-1]) <= {"at", "torch"}

    def _supply(self, name: Name, real: Meaning) -> None:
        known_names, everything = self.known_names, self.known_names.ours.all_files
        scopes = [MACRO, *self._scopes(known_names.ours, everything)]
        reached, anywhere = self._resolve(known_names.ours, everything, name, scopes)
        files = sorted(anywhere.files if reached == name else ())
        files = [file for file in files if file in real.files or known_names.is_ours(file)]
        files = [
            file for file in files if not known_names.is_torch(file)
        ] or files  # not torch's complex sqrt
        parts = [part for file in files if (part := known_names.offering(file, self._real))]
        if not parts:
            raise NeedsStock(f"{self.unit.name} names {'::'.join(name)}, which the stand-in lacks")
        parts.sort(key=lambda part: len(known_names.ours.files_of([part])))
        for part in parts[:1] if real.namespaces else parts:
            self._add(part)

    def _complete(self, name: Name, real: Meaning) -> None:
        for header in _COMPLETING:
            if (real.files - self._ours) & self.known_names.real.files_of([header]):
                self._add_if_real(header, self._real)
        if name[-1] in _DEFINED_IN:
            self._add_if_real(_DEFINED_IN[name[-1]], self._real)

    def _add_if_real(self, header: str, real: Set[str]) -> None:
        file = self.known_names.ours.by_name.get(header)
        if file in real and header not in self.parts:
            self.parts.append(header)
            self._ours |= self.known_names.ours.files_of([header])

    def _add(self, part: str) -> None:
        if self.known_names.ours.by_name[part] not in self._ours:
            self.parts.append(part)
            self._ours |= self.known_names.ours.files_of([part])


def check_headers(unit: Unit, known_names: KnownNames, torch_folders: Sequence[str]) -> None:
    """Each of torch's headers must be one that the stand-in replaces, or one that is light enough to keep."""
    for header in unit.headers:
        if is_torch_header(header, torch_folders):
            if header not in known_names.real.by_name or header not in known_names.ours.by_name:
                raise NeedsStock(f"{unit.name} includes <{header}>, which the stand-in lacks")
        elif (INCLUDE / header).is_file() or header.startswith("kg_"):
            raise NeedsStock(f"{unit.name} includes <{header}>, which only the stand-in has")


def check_macros(macros: Sequence[str], known_names: KnownNames, where: str) -> None:
    for macro in macros:
        if macro.startswith(("_GLIBCXX", "__")) or macro.endswith("_SOURCE") or known_names.mentions(macro):
            raise NeedsStock(f"the macro {macro}, {where}, may change torch's headers")


def is_torch_header(header: str, torch_folders: Sequence[str]) -> bool:
    return any(os.path.isfile(os.path.join(folder, header)) for folder in torch_folders)


def _declares_operators(file: str) -> bool:
    return os.path.dirname(file).endswith(("ATen/ops", "autograd/generated"))


def _before(header: str, headers: list[str]) -> list[str]:
    return headers[: headers.index(header)]
