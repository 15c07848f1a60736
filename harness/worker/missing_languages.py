"""Tells a kernel language that is missing or broken on this machine from a candidate's mistake."""

import dis
import importlib.util
import traceback

from harness.languages import LANGUAGES
from harness.worker import import_watch
from harness.worker.installed_code import installed_as

# Known to be kernel languages, though kernelgauge has nothing more to say of them.
_OTHERS = {"pycuda": "pycuda", "warp": "warp-lang", "taichi": "taichi", "tvm_ffi": "apache-tvm-ffi"}


def missing_language(error: ImportError) -> str | None:
    """The package to install. A name that an installed language lacks is the candidate's mistake."""
    packages = _OTHERS | {module: each.packages[0] for each in LANGUAGES for module in each.modules}
    for wanted in _wanted_modules(error):
        for module, package in packages.items():
            if f"{wanted}.".startswith(f"{module}.") and not _is_installed(module):
                return package
    return None


def broken_language(error: BaseException) -> str | None:
    """The installed language that failed to import a module of its own, as some do only when they compile."""
    importing = [
        str(frame.f_globals.get("__name__"))
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>" and installed_as(frame.f_code.co_filename)
    ]
    return next((each.title for name in reversed(importing) for each in LANGUAGES if each.owns(name)), None)


def _wanted_modules(error: ImportError) -> list[str]:
    """For `from cuda import tile` the error names only `cuda`, so the failing statement is read too."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frame = next(each for each in reversed(frames) if each.f_globals is not vars(import_watch))
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset >= frame.f_lasti][:2]
    names = [step.argval for step in steps if step.opname in ("IMPORT_NAME", "IMPORT_FROM")]
    if steps and steps[0].opname == "IMPORT_FROM":
        names = [error.name or "", names[0]]
    return [error.name or "", *names[:1], ".".join(names)]


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False
