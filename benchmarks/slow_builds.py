"""Builds files that miss the fast path, trimmed and as torch would: `python benchmarks/slow_builds.py`.

It takes solutions (.py), which it imports unconfined, or kernels (.cu) that define `Tensor run(Tensor)`. The
default is benchmarks/fallbacks/. It reports CPU seconds, and the critical path: the CPU time of the busiest
process at each moment, which is what a build takes with cores to spare. Exits with 1 if the two builds
differ in an error or a kernel. Host functions whose code differs are listed, to be read: what g++ infers
about exceptions depends on the order in which it meets functions.
"""

import contextlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _common import ROOT, begin, make_parser, report
from _sass import differing, portable, read_kernels
from torch.utils import cpp_extension

from harness.core.settings import Settings
from harness.evaluator.session import Session
from harness.languages.cuda.builder import Build, Builder
from harness.languages.cuda.extensions import Extensions
from harness.languages.cuda.trimmed.compile import TRIMMED
from harness.protocol.builds import BuildReply, BuildRequest

_POLL_S = 0.2
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
# An address or an offset, which depends on what else the library holds.
_PLACE = re.compile(r"-?0x[0-9a-f]+(?=\(%rip\))|\b[0-9a-f]+ (?=<)|\s+# .*|_{0,2}tmpxft_\w+")


def read_requests(path: Path) -> list[BuildRequest]:
    requests: list[BuildRequest] = []

    def ask(request: BuildRequest) -> BuildReply:
        requests.append(request)
        return BuildReply()

    Extensions(ask, runnable=False).install()
    if path.suffix == ".py":
        runpy.run_path(str(path))
    else:
        declaration = "torch::Tensor run(torch::Tensor x);"
        cpp_extension.load_inline(path.stem, declaration, path.read_text(), functions=["run"])
    return requests


def cpu_seconds(pid: int) -> Iterator[tuple[int, float]]:
    """Of a process and of each below it."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        yield pid, (int(fields[11]) + int(fields[12])) * _TICK_S
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from cpu_seconds(int(child))


def measure(builder: Builder, request: BuildRequest) -> tuple[Build, dict[str, float]]:
    builds: list[Build] = []
    thread = threading.Thread(target=lambda: builds.append(builder.build(request, "")))
    seen, total, critical, started = dict(cpu_seconds(os.getpid())), 0.0, 0.0, time.monotonic()
    thread.start()
    while thread.is_alive():
        thread.join(_POLL_S)
        now = dict(cpu_seconds(os.getpid()))
        used = [seconds - seen.get(pid, 0.0) for pid, seconds in now.items()]
        seen, total, critical = seen | now, total + sum(used), critical + max(used)
    return builds[0], {"cpu_s": total, "critical_path_s": critical, "wall_s": time.monotonic() - started}


def read_functions(library: str) -> dict[str, set[str]]:
    """The instructions of each host function that the compilers made from the sources."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", "--no-addresses", "-j", ".text", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    pieces = re.split(r"^<(\S+)>:$", portable(listing), flags=re.M)
    functions: dict[str, set[str]] = {}
    for name, code in zip(pieces[1::2], pieces[2::2], strict=True):
        lines = [
            line for line in _PLACE.sub("", code).split("\n") if not re.search(r"nop|xchg +%ax|^$", line)
        ]
        # A constructor's two entry points share their code, and either may lend it its name.
        name = re.sub(r"C2(?=[EI])", "C1", _PLACE.sub("", name))
        functions.setdefault(name, set()).add("\n".join(lines))
    return functions


def compare(trimmed: Build, stock: Build) -> dict[str, Any]:
    libraries = trimmed.reply.library, stock.reply.library
    if not (libraries[0] and libraries[1]):
        error = stock.reply.error
        same = trimmed.reply == stock.reply and not stock.fault
        return {"error": error and error.message.split("\n")[0], "differences": [] if same else ["the error"]}
    kernels = [read_kernels([library]) for library in map(str, libraries)]
    actual, expected = map(read_functions, map(str, libraries))
    changed = [name for name in actual if actual[name] != expected.get(name)]
    is_comparable = trimmed.path == stock.path  # the fast path has other host code by design
    return {
        "kernels": len(kernels[1]),
        "host_functions": len(actual),
        "functions_only_in_stock": len(expected.keys() - actual.keys()),
        "host_functions_that_differ": changed if is_comparable else None,
        "differences": differing(*kernels),
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--cache", type=Path, help="a cache that has the runtime; default: a new one")
    args = parser.parse_args()
    files = args.files or sorted((ROOT / "benchmarks" / "fallbacks").glob("*.cu"))
    if missing := [str(path) for path in files if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    work, deadline = begin(args)
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "9.0")
    os.environ["KERNELGAUGE_CACHE"] = str(args.cache or work / "cache")
    os.environ["TORCH_EXTENSIONS_DIR"] = tempfile.tempdir = str(work)
    rows: dict[str, Any] = {}
    # A daemon's compilers are not below this process, where their time is read.
    default, stock = (Session(Settings(stock_build=each), use_daemon=False) for each in (False, True))
    with default, stock:
        default.builder.warm_up()
        for path, request in ((file, each) for file in files for each in read_requests(file)):
            if not deadline.left:
                break
            (ours, after), (theirs, before) = (measure(side.builder, request) for side in (default, stock))
            reason = re.search(r"Stock build of \w+: (.*)", ours.log)
            row = {"reason": reason and reason[1][:100], "sources_trimmed": ours.log.count(TRIMMED)}
            row |= {"stock": before | {"path": theirs.path}, "default": after | {"path": ours.path}}
            name = f"{path.stem}/{request.name}"
            rows[name] = row | compare(ours, theirs)
            report({name: rows[name]}, {}, None)
    different = [name for name, row in rows.items() if row["differences"]]
    report({"builds": len(rows), "different": different}, rows, args.out)
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
