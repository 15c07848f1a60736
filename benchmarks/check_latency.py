"""Seconds for `run.py check` on a small CUDA file that is new: `python benchmarks/check_latency.py`.

Each repeat has a kernel that no cache has seen. The one-time runtime build is timed apart.
"""

import sys
import uuid
from pathlib import Path
from typing import Any

from _common import (
    SMALL_REFERENCE,
    Deadline,
    Row,
    begin,
    build_runtime,
    evaluate,
    make_parser,
    median,
    ratio,
    read_rows,
    report,
)

_CANDIDATE = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void KERNEL(const float* x, float* out, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = 2 * x[i];
}

torch::Tensor twice(torch::Tensor x) {
    auto out = torch::empty_like(x);
    const int count = x.numel();
    KERNEL<<<(count + 255) / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), count);
    return out;
}
"""

extension = load_inline("twice", "torch::Tensor twice(torch::Tensor x);", SOURCE, functions=["twice"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.twice(x)
'''


def check_new_file(work: Path, cache: Path, flags: list[str], deadline: Deadline) -> Row | None:
    """None if the deadline came first."""
    name = f"twice_{uuid.uuid4().hex[:12]}"
    reference, candidate = work / "twice.py", work / f"{name}.py"
    reference.write_text(SMALL_REFERENCE)
    candidate.write_text(_CANDIDATE.replace("KERNEL", name))
    ended = evaluate(["check", reference, candidate, *flags], work / name, cache, deadline)
    if ended.code is None:
        return None
    (row,) = read_rows(work / name).values()
    return {"seconds": ended.seconds} | {
        key: row[key] for key in ("status", "build_path", "build_s", "judge_s")
    }


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stock", action="store_true", help="also check one file with --stock-build")
    parser.add_argument("--cache", type=Path, help="a cache that already holds the runtime")
    args = parser.parse_args()
    work, deadline = begin(args)
    cache = (args.cache or work / "check-cache").resolve()
    summary: dict[str, Any] = {} if args.cache else {"runtime_build_s": build_runtime(cache, deadline)}
    fast = [row for _ in range(args.repeats) if (row := check_new_file(work, cache, [], deadline))]
    summary |= {f"fast_{number}": row for number, row in enumerate(fast, 1)}
    summary["median_s"] = median(row["seconds"] for row in fast)
    if args.stock and (stock := check_new_file(work, cache, ["--stock-build"], deadline)):
        summary |= {"stock": stock, "ratio": ratio(stock["seconds"], summary["median_s"])}
    report(summary, {}, args.out)
    return int(any(row["status"] not in ("pass", "built") for row in fast))


if __name__ == "__main__":
    sys.exit(main())
