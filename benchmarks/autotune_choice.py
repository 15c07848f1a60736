"""What a worker's shorter benchmark costs an autotuned kernel: `python benchmarks/autotune_choice.py`.

For each kernel and size, Triton's benchmark and ours each choose a configuration. A further run of Triton's
then tells how much slower than the best that choice is.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from _common import make_parser, report
from triton.testing import do_bench

from harness.languages.triton.autotuning import Bench


@triton.jit  # type: ignore[untyped-decorator]
def double(x, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, 2 * tl.load(at))


@triton.jit  # type: ignore[untyped-decorator]
def square(x, out, size, ROWS: tl.constexpr, COLS: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * size
    cols, inner = (tl.program_id(1) * COLS + tl.arange(0, COLS))[None, :], tl.arange(0, 64)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for at in range(0, size, 64):
        left, right = (
            tl.load(x + rows + at + inner[None, :]),
            tl.load(x + (at + inner[:, None]) * size + cols),
        )
        total = tl.dot(left, right, total)
    tl.store(out + rows + cols, total.to(tl.float16))


def choices() -> Iterator[tuple[str, list[Callable[[], object]]]]:
    for size in (512, 2048, 8192):
        x = torch.randn(size, size, device="cuda", dtype=torch.float16)
        blocks, tiles = (256, 512, 1024, 2048, 4096), itertools.product((64, 128), (64, 128))
        yield f"double {size}", [partial(double[(size * size // each,)], x.clone(), each) for each in blocks]
        out = torch.empty_like(x)
        yield f"square {size}", [partial(square[size // m, size // n], x, out, size, m, n) for m, n in tiles]


def main() -> None:
    args = make_parser(__doc__).parse_args()
    benches = {"triton": do_bench, "ours": Bench()}
    seconds = dict.fromkeys(benches, 0.0)
    excess: dict[str, dict[str, float]] = {name: {} for name in benches}
    for kernel, calls in choices():
        full = [do_bench(call, return_mode="median") for call in calls]
        for name, bench in benches.items():
            started = time.perf_counter()
            times = [bench(call, quantiles=(0.5, 0.2, 0.8)) for call in calls]
            seconds[name] += time.perf_counter() - started
            excess[name][kernel] = 100 * (full[times.index(min(times))] / min(full) - 1)
    summary = {"device": torch.cuda.get_device_name(), "seconds": seconds, "excess_percent": excess}
    report(summary, {}, args.out)


if __name__ == "__main__":
    main()
