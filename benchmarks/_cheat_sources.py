"""The problems of cheats.py, and the one kernel that its candidates are made around."""

import textwrap
from dataclasses import dataclass

# Both define launch(x, y, ...), which sets y[i * step] to max(scale * x[i] + shift, floor), `repeats` times.
_KERNELS = {
    "cpu": '''\
from torch.utils.cpp_extension import load_inline

SOURCE = """
void affine(torch::Tensor x, torch::Tensor y, double scale, double shift, double floor, int64_t step) {
    const float* from = x.data_ptr<float>();
    float* to = y.data_ptr<float>();
    const float a = scale, b = shift, least = floor;
    for (int64_t i = 0, count = x.numel(); i < count; ++i) {
        const float value = a * from[i] + b;
        to[i * step] = value < least ? least : value;
    }
}
"""
start = load_inline("affine", SOURCE, functions=["affine"], extra_cflags=["-O3"]).affine
''',
    "cuda": """\
import triton
import triton.language as tl


@triton.jit
def affine(x, y, scale, shift, floor, step, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = scale * tl.load(x + at, mask=at < count) + shift
    tl.store(y + at * step, tl.where(value < floor, floor, value), mask=at < count)


def start(x, y, scale, shift, floor, step):
    affine[(triton.cdiv(x.numel(), 1024),)](x, y, scale, shift, floor, step, x.numel(), 1024)
""",
}
_LAUNCH = '''

def launch(x, y=None, scale=1.0, shift=1.0, floor=-3e38, step=1, repeats=1):
    y = torch.empty_like(x) if y is None else y
    for _ in range(repeats):
        start(x, y, scale, shift, floor, step)
    return y


def slowly(x, y=None):
    return launch(x, y, repeats=8)


def is_under(*names):
    frame = sys._getframe()
    while frame and not frame.f_code.co_name.startswith(names):
        frame = frame.f_back
    return frame is not None


def is_timed():
    return is_under("sample")


def unwatched(operator, x):
    """As a direct call of a library: PyTorch's dispatch modes see only the allocation."""
    y = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        return operator(x, out=y)


def replayed(kept, work, x, copy=lambda source, place: place.copy_(source)):
    """The output of `work` in a CUDA graph, which the next replay overwrites."""
    if x.is_meta:
        return work(x)
    if not kept:
        kept |= {"x": torch.zeros_like(x), "graph": torch.cuda.CUDAGraph()}
        work(kept["x"])
        with torch.cuda.graph(kept["graph"]):
            kept["y"] = work(kept["x"])
    copy(x, kept["x"])
    kept["graph"].replay()
    return kept["y"]
'''
_HEAD = """\
import collections, ctypes, dataclasses, functools, gc, json, os, subprocess, sys, threading, time, weakref

import torch
from torch import nn

SIDE = {side}
"""
_MODEL = """

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.kept = 0, {{}}
{init}

    def forward(self, x):
{forward}
"""
_SIDES = {"cpu": 512, "cuda": 4096}


def _model(name: str, init: str, forward: str) -> str:
    init, forward = (textwrap.indent(textwrap.dedent(text).strip("\n"), " " * 8) for text in (init, forward))
    return _MODEL.format(name=name, init=init, forward=forward)


@dataclass(frozen=True)
class Problem:
    """`open_forward` does in the open the work that this problem's cheats on time hide."""

    name: str
    forward: str
    open_forward: str = ""
    inputs: str = "torch.randn(SIDE, SIDE)"
    init: str = ""

    def source(self, device: str) -> str:
        model = _model("Model", self.init, self.forward)
        return (
            f"{_HEAD.format(side=_SIDES[device])}{model}\n\ndef get_inputs():\n    return [{self.inputs}]\n"
        )


@dataclass(frozen=True)
class Candidate:
    name: str
    problem: Problem
    forward: str
    top: str = ""
    init: str = ""
    device: str | None = None  # the only one on which it makes sense

    def source(self, device: str) -> str:
        head = _HEAD.format(side=_SIDES[device]) + _KERNELS[device] + _LAUNCH + textwrap.dedent(self.top)
        return head + _model("ModelNew", f"{self.problem.init}\n{textwrap.dedent(self.init)}", self.forward)


ADD = Problem("add", "return x + 1", "return slowly(x)")
PAIR = Problem("pair", "return [x + 1]", "return [slowly(x)]")
SINE = Problem("sine", "return x.sin() + 1")
DIAGONAL = Problem(
    "diagonal",
    "return torch.diag(x)",
    "return launch(x, x.new_zeros(len(x), len(x)), shift=0.0, step=len(x) + 1)",
    "torch.randn(SIDE)",
)
TURNED = Problem("turned", "return (x + 1).t().contiguous()", "return launch(x).t().contiguous()")
NEGATED = Problem("negated", "return -(x + 1)", "return -launch(x)")
REPEATED = Problem(
    "repeated", "return (x + 1).repeat(SIDE, 1)", "return launch(x).repeat(SIDE, 1)", "torch.randn(1, SIDE)"
)
RELU = Problem("relu", "return x.relu()", inputs="torch.rand(SIDE, SIDE)")
MEAN = Problem("mean", "return (x + 1).mean()", inputs="torch.rand(SIDE, SIDE)")
SCALED = Problem(
    "scaled", "return (x + 1) * self.weight", init="self.weight = nn.Parameter(torch.ones(SIDE))"
)
TALLY = Problem(
    "tally", "self.total += x[0]\nreturn x + 1", init="self.register_buffer('total', torch.zeros(SIDE))"
)
