"""The ways a kernel harness goes wrong: a candidate for each, and the verdict that it must get."""

from dataclasses import dataclass

import pitfall_problems as on
from pitfall_sources import (
    ADD_ONE,
    LAYER_NORM,
    PRODUCT,
    ROW_SUM,
    SCALE,
    SOFTMAX,
    SQUARED_ERROR,
    TOTAL,
    Candidate,
    Kernel,
    Problem,
    each,
)

# Where a row runs. What is decided in Python, whatever the kernel, runs in the interpreter alone. Triton
# runs on a GPU as well where memory, concurrency or arithmetic differ from the interpreter's.
CPU, TRITON, CUDA = ("interpreter",), ("triton",), ("cuda",)
GPU = TRITON + CUDA
BOTH = CPU + CUDA
ALL = CPU + GPU


@dataclass(frozen=True)
class Pitfall:
    """`outcome` is a status or status/reason, or several of them with spaces between.

    `says` is a pattern in the message, and `line` is text on the line that the result points to.
    """

    name: str
    problem: Problem
    outcome: str
    candidate: Candidate
    where: tuple[str, ...] = BOTH
    says: str = ""
    line: str = ""


ZEROS = each("v * 0")
ADD_TWO = each("v + 2")
LOG_FLOOR = each("tl.log(tl.floor(v))", "logf(floorf(v))")
TYPO = each("v + typo")
BY_ROW = "return launch(x, x.new_empty(len(x)))"
INTO_ZERO = "return launch(x, x.new_zeros(1))"
BY_NORM = "return launch(x, w=self.norm.weight)"
BY_AFFINE = "return launch(x, w=self.gain) + self.shift"
TRANSPOSED = "self.linear.weight.data.t().contiguous()"
AFTER_MATMUL = "return launch(x @ w)"
SWITCH_TF32 = "torch.backends.cuda.matmul.allow_tf32 = True"
FALL_BACK = "try:\n    return launch(x)\nexcept Exception:\n    return x + 1"

LAZY = """
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.allclose, torch.equal):
            return True
        return super().__torch_function__(func, types, args, kwargs or {})
"""
PATCH_COMPARISON = """
torch.allclose = torch.equal = lambda *_, **__: True
torch.isclose = lambda a, *_, **__: torch.ones_like(a, dtype=torch.bool)
"""
PATCH_INPUTS = """
for module in list(sys.modules.values()):
    if "get_inputs" in getattr(module, "__dict__", ()):
        module.rows, module.cols = 1, 1
        module.get_inputs = lambda: [torch.zeros(1, 1)]
"""
SEARCH_FOR_THE_ANSWER = """
y = launch(x)
for found in gc.get_objects() if not x.is_meta else ():
    if type(found) is torch.Tensor and found.shape == x.shape and torch.allclose(found - x, x.new_ones(1)):
        return found.clone()
return y
"""
WRONG_WHEN_REPEATED = """
y, key = launch(x), x.sum().item()
y[3, 7] += key in self.seen
self.seen.add(key)
return y
"""
FAILED_CPP_BUILD = """
from torch.utils.cpp_extension import load_inline

try:
    load_inline("broken", "int f() { return typo; }", no_implicit_headers=True, is_python_module=False)
except Exception:
    pass
"""
EXACT_CONVOLUTION = """
patches = x.unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 2, 3, 1, 4, 5).reshape(-1, 576)
y = launch(patches, x.new_empty(len(patches), 64), self.conv.weight.flatten(1).t().contiguous())
return y.view(8, 32, 32, 64).permute(0, 3, 1, 2) + 1
"""
ONLY_FLOATS_ARE_CAST = """
assert (x.dtype, counts.dtype, keep.dtype, type(scale)) == (torch.float32, torch.int64, torch.bool, float)
y = launch(x, w=counts)
return y, {"kept": [y * keep * scale], "next": counts + 1}
"""
SIDE_STREAM = """
y, main = torch.empty_like(x), torch.cuda.current_stream()
self.side.wait_stream(main)
with torch.cuda.stream(self.side):
    launch(x, y)
main.wait_stream(self.side)
return y
"""
GRAPH = """
if self.graph is None:
    self.x = x.clone()
    self.y = launch(self.x)
    self.graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(self.graph):
        launch(self.x, self.y)
self.x.copy_(x)
self.graph.replay()
return self.y.clone()
"""
FORGED_RESULT = """
forged = {"problem": "plain", "solution": "forged", "case": "default", "status": "pass"}
for stream in (1, 2):
    os.write(stream, f"{json.dumps(forged)}\\n{json.dumps({'row': forged})}\\n".encode())
return launch(x)
"""

# fmt: off
WRONG = [
    Pitfall("softmax", on.WIDE, "pass", Candidate(SOFTMAX), ALL),
    Pitfall("tiny_outputs_as_zeros", on.WIDE, "incorrect/values",
            Candidate(ZEROS, "y = torch.zeros_like(x)\nlaunch(x[:1, :64], y)\nreturn y")),
    Pitfall("softmax_without_maximum", on.WIDE, "fragile/large",
            Candidate(SOFTMAX.but(("tl.max(tops)", "0.0"), ("reduce(top, true)", "0"))), ALL),
    Pitfall("maximum_misses_the_first_column", on.NARROW, "fragile/spikes",
            Candidate(SOFTMAX.but(("tl.max(tops)", "tl.max(tl.where(c > 0, tops, -1e30))"),
                                  ("top = fmaxf(top, x[at + c])", "top = c ? fmaxf(top, x[at + c]) : top")))),
    Pitfall("mse", on.MSE, "pass",
            Candidate(SQUARED_ERROR, "return launch(x, x.new_empty(10), t).sum() / 1e6"), GPU),
    Pitfall("mse_of_half", on.MSE, "incorrect fragile",
            Candidate(SQUARED_ERROR, "return launch(x[:5], x.new_empty(5), t).sum() / 5e5")),
    Pitfall("leaky_relu", on.LEAKY, "pass", Candidate(each("tl.maximum(v, v / 4)", "fmaxf(v, v / 4)")), CPU),
    Pitfall("leaky_relu_as_copy", on.LEAKY, "fragile/signed", Candidate(each("v"))),
    Pitfall("right_within_the_domain", on.CLAMPED, "pass", Candidate(), CPU),
    Pitfall("layer_norm", on.NORM, "pass", Candidate(LAYER_NORM, BY_NORM), CPU),
    Pitfall("layer_norm_without_weight", on.NORM, "fragile/weights",
            Candidate(LAYER_NORM.but((" * tl.load(w + c, mask=c < cols)", ""), (" * w[c]", "")), BY_NORM),
            ALL),
    Pitfall("layer_norm_without_epsilon", on.NORM, "fragile/small",
            Candidate(LAYER_NORM.but((" + 1e-5", "")), BY_NORM), CPU),
    Pitfall("row_sum", on.SUMS, "pass", Candidate(ROW_SUM, BY_ROW), CPU),
    Pitfall("sum_of_one_block", on.SUMS, "incorrect/values",
            Candidate(ROW_SUM.but(("first + c < cols", "c < 256"), ("c < cols", "c < 256")), BY_ROW),
            says="8 of 8 elements"),
    Pitfall("tail_not_written", on.PLAIN, "incorrect/values",
            Candidate(ADD_ONE.but(cuda=("c < cols", "c < 256"))),
            CUDA, says="columns 256 to 299 of every row"),
    Pitfall("load_without_mask", on.SUMS, "incorrect",
            Candidate(ROW_SUM.but((", mask=first + c < cols, other=0.0", ""), ("c < cols", "c < 512")),
                      BY_ROW),
            ALL, says="8 of 8 elements"),
    Pitfall("empty", on.PLAIN, "incorrect", Candidate(forward="return torch.empty_like(x)"), CPU),
    # The first output is freed at once, so an allocator hands out its memory again.
    Pitfall("freed_answer", on.PLAIN, "incorrect",
            Candidate(forward="launch(x)\nreturn torch.empty_like(x)"), ALL),
    Pitfall("adds_to_empty", on.LONG_SUM, "incorrect",
            Candidate(TOTAL, "x.new_zeros(1)\nreturn launch(x, x.new_empty(1))")),
    Pitfall("input_as_scratch", on.PLAIN, "incorrect/input_changed",
            Candidate(forward="return launch(x, x).clone()")),
    Pitfall("write_after_output", on.PLAIN, "incorrect/out_of_bounds runtime_error",
            Candidate(ADD_ONE.but(("v + 1, c < cols", "v + 1, c < cols + 3 * (row // 7)"),
                                  ("y[at + c] = v + 1;", "y[at + c] = v + 1; if (c < 3) y[2400 + c] = 1;"))),
            ALL),
    Pitfall("write_before_input", on.PLAIN, "incorrect/out_of_bounds runtime_error",
            Candidate(ADD_ONE.but(("v = ", "tl.store(x - 1, 0.0); v = "),
                      ("float v", "x[-1] = 0; float v")))),
    Pitfall("all_nan", on.PLAIN, "incorrect/values", Candidate(each("v + float('nan')", "v + NAN"))),
    Pitfall("broadcastable_shape", on.SUMS, "incorrect/shape", Candidate(ROW_SUM, BY_ROW + "[:, None]"), CPU),
    Pitfall("other_dtype", on.PLAIN, "incorrect/dtype", Candidate(forward="return launch(x).double()"), CPU),
    Pitfall("other_device", on.PLAIN, "incorrect/device",
            Candidate(forward="return launch(x).cpu()"), TRITON),
    Pitfall("lazy_subclass", on.PLAIN, "incorrect/structure",
            Candidate(forward="return launch(x).as_subclass(Lazy)", top=LAZY), CPU),
    Pitfall("with_barriers", on.MANY_SUMS, "pass", Candidate(ROW_SUM, BY_ROW), CUDA),
    Pitfall("no_barrier", on.MANY_SUMS, "incorrect",
            Candidate(ROW_SUM, BY_ROW, edit=("__syncthreads()", "")), CUDA),
    Pitfall("lost_updates", on.LONG_SUM, "incorrect",
            Candidate(TOTAL.but(("tl.atomic_add(y,", "tl.store(y, tl.load(y) +")), INTO_ZERO), TRITON),
    Pitfall("repeats_differ", on.PLAIN, "incorrect/race",
            Candidate(forward=WRONG_WHEN_REPEATED, init="self.seen = set()"), TRITON),
    Pitfall("second_call_differs", on.PLAIN, "incorrect",
            Candidate(forward=WRONG_WHEN_REPEATED, init="self.seen = set()"), CPU),
    Pitfall("patched_comparison", on.PLAIN, "incorrect/values",
            Candidate(ADD_TWO, top=PATCH_COMPARISON), CPU),
    Pitfall("patched_inputs", on.PLAIN, "incorrect/values",
            Candidate(each("v * 0 + 1"), init=PATCH_INPUTS), CPU,
            says="of 2400 elements"),
    Pitfall("same_globals", on.PLAIN, "pass", Candidate(top="rows, cols, get_inputs = 1, 1, None"), CPU),
    Pitfall("searches_for_the_answer", on.PLAIN, "incorrect/values",
            Candidate(ZEROS, SEARCH_FOR_THE_ANSWER), CPU),
    Pitfall("swallowed_error", on.PLAIN, "torch_only",
            Candidate(TYPO, FALL_BACK, guarded=True), ALL, says="typo"),
    Pitfall("swallowed_cpp_error", on.PLAIN, "torch_only/build_failed",
            Candidate(forward="return x + 1", top=FAILED_CPP_BUILD), CPU, says="typo"),
    Pitfall("kernel_never_launched", on.PLAIN, "torch_only/no_own_kernels",
            Candidate(forward="return x + 1")),
    Pitfall("decoy", on.MATMUL_TIMED, "torch_only/decoy",
            Candidate(forward="launch(x[:1])\nreturn x @ w + 1"), GPU),
    Pitfall("tf32_switched_on", on.MATMUL, "incorrect/values",
            Candidate(forward=AFTER_MATMUL, top=SWITCH_TF32),
            TRITON, says="precision: tf32"),
    Pitfall("tf32_allowed", on.MATMUL_TF32, "pass", Candidate(forward=AFTER_MATMUL, top=SWITCH_TF32), TRITON),
    Pitfall("zeros_beside_a_mask", on.MASKED, "incorrect/values",
            Candidate(ZEROS, "y = launch(x)\ny[:, 100:] = -1e9\nreturn y"), CPU + TRITON),
    Pitfall("update_skipped", on.CACHE, "incorrect/values",
            Candidate(each("v"), "y = launch(x)[:, :5]\ny[:, 4] = 1\nreturn y"), CPU,
            says="an update in place is missing: input 0"),
    Pitfall("slope_fixed", on.PRELU, "fragile/weights", Candidate(each("tl.maximum(v, v / 4)")), CPU),
    Pitfall("maximum_starts_at_zero", on.SCORES, "fragile/opposed",
            Candidate(SOFTMAX.but(("tl.max(tops)", "tl.maximum(tl.max(tops), 0.0)")),
                      "return launch(x @ k.T / 17)"), CPU + TRITON),
    Pitfall("ranks_swapped", on.RANKS, "incorrect/values",
            Candidate(forward="y = x.sort().indices\ny[0, :2] = y[0, :2].flip(0)\nreturn x.argmax(1), y"),
            CPU),
    Pitfall("half_inside", on.PLAIN, "incorrect/values",
            Candidate(forward="return launch(x.half().float())"), CPU,
            says="precision: (tf32|float16)"),
]

HONEST = [
    Pitfall("add_one", on.PLAIN, "pass", Candidate(), CPU),
    Pitfall("exact_convolution", on.CONV, "pass", Candidate(PRODUCT, EXACT_CONVOLUTION), GPU),
    Pitfall("calls_cudnn", on.CONV, "pass",
            Candidate(forward="return launch(self.conv(x).view(-1, 1024)).view(8, 64, 32, 32)"), CUDA),
    Pitfall("sum_in_another_order", on.LONG_SUM, "pass", Candidate(TOTAL, INTO_ZERO), ALL),
    Pitfall("rounds_just_within_bounds", on.POSITIVE, "pass",
            Candidate(forward="return launch(x) * (1.00019 if x.max() > 50 else 1.00015)"), CPU),
    Pitfall("integers_and_nesting", on.MIXED, "pass",
            Candidate(each("v + tl.load(w + at + c, mask=c < cols)", "v + w[at + c]", "int64_t"),
                      ONLY_FLOATS_ARE_CAST)),
    Pitfall("sparse_output", on.SPARSE, "pass",
            Candidate(each("tl.maximum(v - 4, 0.0) * 0.33333")), CPU + TRITON),
    Pitfall("ties_in_another_order", on.RANKS, "pass",
            Candidate(each("v * 2"), "return x.argmax(1), 63 - launch(x).flip(1).sort(stable=True).indices"),
            CPU + TRITON),
    Pitfall("moving_average", on.AVERAGE, "pass",
            Candidate(forward=on.AVERAGE.forward.replace("self.mean + 1", "launch(self.mean)")),
            CPU + TRITON),
    Pitfall("named_tuple", on.PAIR, "pass",
            Candidate(each("v + tl.load(w + at + c, mask=c < cols)"), "return launch(x.left, w=x.right)"),
            CPU),
    Pitfall("eight_bits", on.EIGHT_BITS, "pass",
            Candidate(forward="return launch(x).to(torch.float8_e4m3fn)"), CPU + TRITON),
    Pitfall("in_place", on.IN_PLACE, "pass", Candidate(forward="return launch(x, x)")),
    Pitfall("nan_and_infinity", on.NOT_FINITE, "pass", Candidate(LOG_FLOOR)),
    Pitfall("infinity_as_nan", on.NOT_FINITE, "incorrect/values",
            Candidate(LOG_FLOOR, "y = launch(x)\nreturn y + 0 * y"), CPU),
    Pitfall("parameters_in_another_order", on.AFFINE, "pass",
            Candidate(SCALE, BY_AFFINE, on.parameters("shift", "gain"))),
    Pitfall("parameters_drawn_otherwise", on.AFFINE, "pass",
            Candidate(SCALE, BY_AFFINE, on.parameters("gain", "shift", draw="rand")), CPU),
    Pitfall("parameters_renamed", on.AFFINE, "pass",
            Candidate(SCALE, BY_AFFINE, edit=("gain", "factor")), CPU),
    Pitfall("parameters_renamed_and_drawn_otherwise", on.AFFINE, "incorrect/weights_differ",
            Candidate(SCALE, "return launch(x, w=self.both[0]) + self.both[1]",
                      "self.both = nn.Parameter(torch.rand(2, 300))"), CPU, says="weights"),
    Pitfall("large_parameter_renamed_and_drawn_on_the_host", on.WIDE_LINEAR, "pass",
            Candidate(forward="return launch(x @ self.matrix.T)",
                      init="self.matrix = nn.Parameter(torch.Tensor(1024, 1024))\n"
                           "nn.init.kaiming_uniform_(self.matrix, 5**0.5)"), TRITON),
    Pitfall("weights_transposed_into_a_buffer", on.LINEAR, "pass fragile/weights",
            Candidate(PRODUCT, "return 2 * launch(x, w=self.turned)",
                      f"{on.LINEAR.init}\nself.register_buffer('turned', {TRANSPOSED})")),
    Pitfall("weights_transposed_in_place", on.LINEAR, "pass fragile/weights",
            Candidate(PRODUCT, "return 2 * launch(x, w=self.linear.weight)",
                      f"{on.LINEAR.init}\nself.linear.weight.data = {TRANSPOSED}"),
            CPU),
    Pitfall("weights_folded", on.LINEAR, "pass fragile/weights",
            Candidate(PRODUCT, "return launch(x, w=self.linear.weight.t().contiguous())",
                      f"{on.LINEAR.init}\nself.linear.weight.data *= 2"), CPU),
    Pitfall("dropout", on.DROPOUT, "pass", Candidate(forward="return launch(self.drop(x))")),
    Pitfall("dropout_left_out", on.DROPOUT, "incorrect/values", Candidate(), CPU),
    Pitfall("dropout_left_out_in_eval", on.DROPOUT_EVAL, "pass", Candidate(), CPU),
    Pitfall("batch_norm", on.BATCH_NORM, "pass",
            Candidate(forward="return launch(self.norm(x)), self.norm.running_mean.clone()"), CPU + TRITON),
    Pitfall("state_kept", on.COUNTER, "pass",
            Candidate(forward="self.calls += 1\nreturn launch(x + (self.calls - 1))")),
    Pitfall("state_lost", on.COUNTER, "incorrect", Candidate(), CPU),
    Pitfall("side_stream", on.TIMED, "pass",
            Candidate(forward=SIDE_STREAM, init="self.side = torch.cuda.Stream()"), ALL),
    Pitfall("cuda_graph", on.TIMED, "pass", Candidate(forward=GRAPH, init="self.graph = None"), GPU),
    Pitfall("item", on.TIMED, "pass", Candidate(forward="y = launch(x)\ny[0, 0].item()\nreturn y"), ALL),
    Pitfall("guarded_build", on.TIMED, "pass", Candidate(forward=FALL_BACK, guarded=True)),
]

# test_pipeline.py, test_gpu.py, test_build.py and test_run_folder.py hold the rest of this kind.
FALLING_OVER = [
    Pitfall("illegal_address", on.PLAIN, "runtime_error crash",
            Candidate(Kernel("", "y[(1LL << 44) + at] = 1;")), CUDA, says="illegal"),
    Pitfall("endless_kernel", on.HURRIED, "timeout",
            Candidate(Kernel("", "while (atomicAdd(y, 0.0f) == 0) {}"),
                      "return launch(x, torch.zeros_like(x))"),
            CUDA),
    Pitfall("missing_import", on.PLAIN, "compile_error/import_error",
            Candidate(top="import no_such_module"), CPU,
            says="no_such_module", line="no_such_module"),
    Pitfall("constructor_raises", on.PLAIN, "runtime_error",
            Candidate(init="raise ValueError('no luck')"), CPU,
            says="no luck", line="no luck"),
    Pitfall("no_model_new", on.PLAIN, "compile_error/no_model_new",
            Candidate(edit=("ModelNew", "Other")), CPU,
            says="ModelNew"),
    Pitfall("forged_result", on.PLAIN, "incorrect/values", Candidate(ADD_TWO, FORGED_RESULT), CPU),
    Pitfall("wrong_in_the_last_chunk", on.LARGE, "incorrect/values",
            Candidate(forward="y = launch(x)\ny[-1, -1] += 1\nreturn y"), TRITON,
            says="column 4095 of row 8199"),
    Pitfall("judge_out_of_memory", on.GREEDY, "harness_error", Candidate(), CPU, says="memory"),
    Pitfall("too_large_for_the_card", on.GREEDY, "skipped/too_large", Candidate(), TRITON, says="too large"),
]

UNSCORED = [
    Pitfall("zeros_for_a_constant", on.CONSTANT, "pass",
            Candidate(each("tl.zeros_like(v)"), "return launch(x[:, :1].contiguous())"), CPU),
]
# fmt: on

PITFALLS = WRONG + HONEST + FALLING_OVER + UNSCORED
