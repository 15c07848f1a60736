"""Reasons to doubt that a change is the solution's doing, or that no regression means none."""

from collections.abc import Callable, Iterator

from harness.core.result import Result
from harness.core.unjudged import UNJUDGED, causes
from harness.report.cells import count, device_label, one_line
from harness.report.compare import Comparison
from harness.results.frame import is_scored, records

_CONDITIONS = ["protocol", "device", "device_name", "versions", "method"]
_DEVICES = "A ran on {} and B on {}, so times differ with the hardware."
_VERSIONS = "A ran with {} and B with {}, so a change may come from the software."
_METHODS = "A was timed by {} and B by {}, so the times do not measure the same thing."
_RULES = "A was judged by the {} protocol and B by {}. Lenient verdicts are compared where both have them."


def warnings(comparison: Comparison, quote: Callable[[str], str] = one_line) -> list[str]:
    """Text from the files goes through `quote`, which makes it safe where it will be shown."""
    if comparison.shares_no_row():
        return [
            "A and B have no row in common. Rows are matched by problem, solution and case.",
            *_unjudged(comparison),
        ]
    a, b = comparison.a[_CONDITIONS], comparison.b[_CONDITIONS]
    distinct = a.device.notna() & b.device.notna() & ~a.join(b.add_suffix("_b")).duplicated()
    pairs = zip(records(a[distinct]), records(b[distinct]), strict=True)
    differences = sorted({difference for pair in pairs for difference in _differences(*pair)})
    doubts = [sentence.format(*map(quote, values)) for sentence, *values in differences]
    return doubts + _unjudged(comparison) + _unchecked(comparison)


def _differences(a: Result, b: Result) -> Iterator[tuple[str, str, str]]:
    """A field that one side lacks is unknown, not different."""
    if _differ(a.protocol, b.protocol):
        yield _RULES, str(a.protocol), str(b.protocol)
    if (a.device == "cpu") != (b.device == "cpu"):
        yield _DEVICES, device_label(a), device_label(b)
        return  # versions and method differ too, for that reason alone
    if _differ(a.device_name, b.device_name):
        yield _DEVICES, device_label(a), device_label(b)
    if a.versions and b.versions:
        ours, theirs = _versions(a.versions), _versions(b.versions)
        if names := [name for name in ours if name in theirs and ours[name] != theirs[name]]:
            yield _VERSIONS, " ".join(ours[name] for name in names), " ".join(theirs[name] for name in names)
    if _differ(a.method, b.method):
        yield _METHODS, str(a.method), str(b.method)


def _differ(a: str | None, b: str | None) -> bool:
    """By words, since copied text may have gained no-break spaces."""
    return bool(a and b and a.split() != b.split())


def _versions(text: str) -> dict[str, str]:
    return {part.partition("=")[0]: part for part in text.split()}


def _unjudged(comparison: Comparison) -> list[str]:
    sentences = []
    for name, side in (("A", comparison.a), ("B", comparison.b)):
        statuses = side.status[side.role == "candidate"]
        if len(statuses) and statuses.isin(UNJUDGED).all():
            sentences.append(f"Nothing was judged in {name} ({causes(statuses)}).")
    if not sentences and comparison.regression_percent is not None and (lost := comparison.unjudged()):
        rows = count(len(lost), "row")
        sentences.append(f"Nothing was judged in {rows} ({causes(lost)}), so a regression may be missed.")
    return sentences


def _unchecked(comparison: Comparison) -> list[str]:
    """A check that passes because it saw nothing must not look like one that passed."""
    if comparison.regression_percent is None:
        return []
    seen = comparison.changes.fails | comparison.changes.checked
    if missed := (is_scored(comparison.a) & ~seen).sum():
        need = "A row must be scored in both, with time_us, speedup_low and speedup_high."
        return [f"--fail-on-regression could not check {count(missed, 'scored row')} of A. {need}"]
    if not seen.any():
        return ["--fail-on-regression checked nothing, since no row is scored and timed in both."]
    return []
