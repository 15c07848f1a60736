"""References that hang, so that each of their candidates does not wait out the timeout again."""

import time

_ENOUGH = 2  # in a row; a single one may be a candidate's doing, or the machine's
_REMEMBERED_S = 600


class Hangs:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, float]] = {}

    def is_expected(self, key: str) -> bool:
        count, when = self._seen.get(key, (0, 0.0))
        return count >= _ENOUGH and time.monotonic() - when < _REMEMBERED_S

    def record(self, key: str) -> None:
        now, (count, _) = time.monotonic(), self._seen.get(key, (0, 0.0))
        self._seen = {each: seen for each, seen in self._seen.copy().items() if now - seen[1] < _REMEMBERED_S}
        self._seen[key] = count + 1, now

    def forget(self, key: str) -> None:
        self._seen.pop(key, None)
