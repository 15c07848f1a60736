"""More pitfalls: who makes the answer, how inputs arrive, what an output owes its caller, and precision."""

from dataclasses import replace

import pitfall_problems as on
from pitfall_rows import BOTH, BY_AFFINE, BY_ROW, CPU, TRITON, Pitfall
from pitfall_sources import ADD_ONE, ROW_SUM, SCALE, SOFTMAX, Candidate, Problem, each

EITHER = CPU + TRITON
COPY, RELU = each("v"), each("tl.maximum(v, 0.0)", "fmaxf(v, 0)")
ADD_W = each("v + tl.load(w + at + c, mask=c < cols)", "v + w[at + c]")

SINE = Problem("sine", "return x.sin() + 1")
RECTIFIED = Problem("rectified", "return (x * 2).relu()", "torch.rand(rows, cols)")
UNSTRESSED = replace(RECTIFIED, name="unstressed", settings="timing: false\nstress: false")
SHIFTED = Problem(
    "shifted", "return x.sin() + self.shift", init="self.shift = nn.Parameter(torch.zeros(300))"
)
TALLY = Problem(
    "tally",
    "self.last.copy_(x + 1)\nreturn x.sin()",
    init="self.register_buffer('last', torch.zeros(8, 300))",
)
FLIPPED = Problem("flipped", "return x.flip(1)")
CLONED = Problem("cloned", "return x.clone(), x.sum(1)")
NORMALIZED = Problem("normalized", "return x / x.sum()", "torch.rand(rows, cols)")
DIAGONAL = Problem("diagonal", "y = x.sin()\ny[0, 0] += 1\nreturn y", "torch.randn(100, 1000)")

CUSTOM_OPERATOR = """
@torch.library.custom_op("pitfall::add_one", mutates_args=())
def add_one(x: torch.Tensor) -> torch.Tensor:
    return launch(x)


add_one.register_fake(torch.empty_like)
"""
COMPILED = "compiled = torch.compile(lambda x: x.sin() + 1)"
REFUSES_TO_BE_WATCHED = """
if type(torch.utils._python_dispatch._get_current_dispatch_mode()).__name__.endswith("DataFlow"):
    raise RuntimeError("not now")
launch(x)
return x.sin() + 1
"""


def decoy(name, forward, kernel=ADD_ONE, says="", where=BOTH, **more):
    return Pitfall(name, SINE, "torch_only/decoy", Candidate(kernel, forward, **more), where, says)


# fmt: off
WHO_MAKES_THE_ANSWER = [
    decoy("result_dropped", "launch(x)\nreturn x.sin() + 1", says="reaches the output"),
    decoy("scratch_touched", "launch(x[:1], self.scratch)\nreturn x.sin() + 1",
          init="self.register_buffer('scratch', torch.zeros(1, 300))"),
    decoy("result_read_and_dropped", "launch(x).sum().item()\nreturn x.sin() + 1"),
    decoy("number_without_effect", "return x.sin() + 1 + 1e-30 * launch(x[:1])[0, 0].item()"),
    decoy("own_only_in_the_first_call", "self.calls += 1\nif self.calls == 1:\n    return launch(x.sin())\n"
                                        "launch(x)\nreturn x.sin() + 1", init="self.calls = 0"),
    Pitfall("own_only_when_untimed", SINE, "torch_only", Candidate(
        forward="return launch(x.sin()) if gc.isenabled() else x.sin() + 1", top="import gc"), EITHER),
    Pitfall("torch_in_a_thread", SINE, "torch_only/decoy skipped/unknown_origin", Candidate(
        forward="launch(x)\nreturn POOL.submit(lambda: x.sin() + 1).result()",
        top="import concurrent.futures\nPOOL = concurrent.futures.ThreadPoolExecutor()"), EITHER),
    decoy("copy_after", "return launch(x.sin() + 1)", COPY, "only copy"),
    decoy("copy_before", "return launch(x).sin() + 1", COPY, "only copy"),
    decoy("copy_between", "return launch(x.sin()) + 1", COPY),
    decoy("copy_in_place", "y = x.sin() + 1\nreturn launch(y, y)", COPY),
    decoy("copy_of_a_constant", "return x.sin() + launch(ONES[0].to(x.device))", COPY,
          top="ONES = [torch.ones(1, 300)]"),
    decoy("near_copy", "return launch(x.sin() + 1)", each("v * 1.00001"), "right without them"),
    decoy("near_copy_in_place", "y = x.sin() + 1\nreturn launch(y, y)", each("v * 1.00001")),
    decoy("times_zero", "return x.sin() + 1 + 0 * launch(x)"),
    decoy("times_zero_first", "return torch.addcmul(0 * launch(x), x.sin() + 1, torch.ones_like(x))"),
    decoy("times_next_to_nothing", "return x.sin() + 1 + 1e-7 * launch(x).tanh()"),
    decoy("undone", "return (-launch(x)).sin() + 1", each("-v")),
    decoy("overwritten", "return torch.add(x.sin(), 1, out=launch(x))"),
    decoy("in_the_same_buffer",
          "y = x.new_empty(16, 300)\nlaunch(x, y[:8])\nreturn y[8:].copy_(x.sin() + 1)"),
    decoy("beside_inductor", "launch(x[:1])\nreturn compiled(x)", top=COMPILED, where=TRITON),
    Pitfall("cannot_be_followed", SINE, "skipped/unknown_origin",
            Candidate(forward=REFUSES_TO_BE_WATCHED), EITHER, says="not now"),

    Pitfall("epilogue", SINE, "pass", Candidate(forward="return launch(x.sin())")),
    Pitfall("epilogue_in_place", SINE, "pass", Candidate(forward="y = x.sin()\nreturn launch(y, y)")),
    Pitfall("prologue", SINE, "pass", Candidate(each("tl.sin(v)", "sinf(v)"), "return launch(x) + 1")),
    Pitfall("in_a_custom_operator", SINE, "pass",
            Candidate(forward="return add_one(x.sin())", top=CUSTOM_OPERATOR)),
    Pitfall("one_element_in_many", DIAGONAL, "pass",
            Candidate(forward="y = x.sin()\nlaunch(y[:1, :1], y[:1, :1])\nreturn y")),
    Pitfall("identity_on_its_own_inputs", RECTIFIED, "pass", Candidate(RELU, "return launch(x * 2)")),
    Pitfall("identity_without_stress", UNSTRESSED, "pass", Candidate(RELU, "return launch(x * 2)")),
    Pitfall("identity_on_its_own_weights", SHIFTED, "pass",
            Candidate(each("v + tl.load(w + c, mask=c < cols)", "v + w[c]"),
                      "return launch(x.sin(), w=self.shift)")),
    Pitfall("same_values_in_a_workspace", on.LINEAR, "pass",
            Candidate(each("v * 2"), "return x @ launch(self.linear.weight, self.doubled).T",
                      f"{on.LINEAR.init}\nself.register_buffer('doubled', torch.empty(6, 6))")),
    Pitfall("updates_only_a_buffer", TALLY, "pass",
            Candidate(forward="launch(x, self.last)\nreturn x.sin()")),
    Pitfall("moves_values", FLIPPED, "pass",
            Candidate(each("tl.load(x + at + cols - 1 - c, mask=c < cols)", "x[at + cols - 1 - c]"))),
    Pitfall("the_problem_is_a_copy", CLONED, "pass", Candidate(COPY, "return launch(x), x.sum(1)")),
    Pitfall("by_way_of_the_host", NORMALIZED, "pass",
            Candidate(ROW_SUM, "return x / sum(launch(x, x.new_empty(len(x))).tolist())")),
]

ALIASED = Problem("aliased", "x.add_(1)\nreturn y + 1", "(x := torch.randn(rows, cols)), x.view(rows, cols)",
                  arguments="x, y")
HALVES = Problem("halves", "return x + y", "*torch.randn(rows, 2 * cols).chunk(2, 1)", arguments="x, y")
OFFSET = Problem("offset", "return x + 1", "torch.randn(rows * cols + 1)[1:].view(rows, cols)")
EXPANDED = Problem("expanded", "return x + 1", "torch.randn(1, cols).expand(rows, cols)")
SQUARE = Problem("square", "return x * x", settings="timing: false\nbackward: true")

AS_MADE = """
assert (x.stride(), x.storage_offset(), y.storage_offset()) == ((600, 1), 0, 300)
assert y.data_ptr() - x.data_ptr() == 1200 or x.is_meta
return launch(x.contiguous(), w=y.contiguous())
"""
SQUARE_FUNCTION = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * launch(*ctx.saved_tensors, w={})
"""


def square(gradient):
    product = each("v * tl.load(w + at + c, mask=c < cols)", "v * w[at + c]")
    return Candidate(product, "return Square.apply(x)", top=SQUARE_FUNCTION.format(gradient))


INPUTS_AS_MADE = [
    Pitfall("alias_followed", ALIASED, "pass", Candidate(forward="launch(x, x)\nreturn launch(y)")),
    Pitfall("alias_missed", ALIASED, "incorrect/values",
            Candidate(forward="z = launch(y)\nlaunch(x, x)\nreturn z")),
    Pitfall("slices_as_made", HALVES, "pass", Candidate(ADD_W, AS_MADE)),
    Pitfall("slices_taken_for_dense", HALVES, "incorrect/values",
            Candidate(ADD_W, "return launch(x, x.new_empty(x.shape), y)")),
    Pitfall("not_aligned", OFFSET, "pass",
            Candidate(forward="assert x.data_ptr() % 16 == 4 or x.is_meta\nreturn launch(x)")),
    Pitfall("offset_ignored", OFFSET, "incorrect/values",
            Candidate(forward="return launch(x.as_strided(x.shape, x.stride(), 0))")),
    Pitfall("write_before_a_slice", OFFSET, "incorrect/out_of_bounds",
            Candidate(forward="x.as_strided((1,), (1,), 0).zero_()\nreturn launch(x)"), CPU),
    Pitfall("expanded_input", EXPANDED, "pass",
            Candidate(forward="assert x.stride(0) == 0\nreturn launch(x.contiguous())")),
    Pitfall("gradient_made_dense", SQUARE, "pass", square("gradient.contiguous()")),
    Pitfall("gradient_taken_for_dense", SQUARE, "fragile/transposed", square("gradient"), says="strides"),
    Pitfall("sliced_gradient_taken_for_dense", SQUARE, "fragile/sliced",
            square("gradient if gradient.stride(1) == 1 else gradient.contiguous()"), EITHER),
    Pitfall("broadcast_gradient_taken_for_dense", SQUARE, "fragile/broadcast",
            square("gradient.contiguous() if gradient.stride(0) else gradient"), CPU),
]

KV_CACHE = Problem("kv_cache", "self.cache[1:] = self.cache[:-1].clone()\nself.cache[0] = x[0]\nreturn x + 1",
                   init="self.register_buffer('cache', torch.zeros(4, 300))")
RUNNING = Problem("running", "return self.norm(x) + 1", "torch.randn(32, 30)",
                  "self.norm = nn.BatchNorm1d(30)")
RUNNING_BACKWARD = replace(RUNNING, name="running_backward", settings="timing: false\nbackward: true")
KEEPS_ITS_OUTPUT = Problem("keeps_its_output", "return torch.add(x, 1, out=self.y)",
                           init="self.register_buffer('y', torch.zeros(8, 300))")
RING = "self.ring = [*self.ring[1:], self.ring[0]]\nreturn launch(x, self.ring[0])"
WITHOUT_STATISTICS = "nn.functional.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)"
WRONG_AT_FIRST = "CALLS.append(x)\nreturn launch(x, w=self.gain) + self.shift + (len(CALLS) == 1)"
KEEP_CACHE = KV_CACHE.forward.replace("x + 1", "launch(x)")

OUTPUTS_AND_STATE = [
    Pitfall("output_reused", on.PLAIN, "fragile/output_reused",
            Candidate(forward="return launch(x, self.y)", init=KEEPS_ITS_OUTPUT.init)),
    Pitfall("two_outputs_by_turns", on.PLAIN, "fragile/output_reused",
            Candidate(forward=f"self.ring = self.ring or [x.clone(), x.clone()]\n{RING}",
                      init="self.ring = []")),
    Pitfall("reused_as_the_reference_does", KEEPS_ITS_OUTPUT, "pass",
            Candidate(forward="return launch(x, self.y)")),
    Pitfall("cache_kept", KV_CACHE, "pass", Candidate(forward=KEEP_CACHE)),
    Pitfall("cache_renamed", KV_CACHE, "pass", Candidate(forward=KEEP_CACHE, edit=("cache", "past")), CPU),
    Pitfall("cache_not_kept", KV_CACHE, "incorrect/state", Candidate(), says="buffer cache"),
    Pitfall("cache_not_shifted", KV_CACHE, "incorrect/state",
            Candidate(forward="self.cache[0] = x[0]\nreturn launch(x)"), CPU),
    Pitfall("no_cache", KV_CACHE, "incorrect/state", Candidate(init=""), CPU, says="has none"),
    Pitfall("statistics_kept", RUNNING, "pass", Candidate(forward="return launch(self.norm(x))")),
    Pitfall("statistics_not_kept", RUNNING, "incorrect/state",
            Candidate(forward=f"return launch({WITHOUT_STATISTICS})"), says="running_mean"),
    Pitfall("statistics_kept_with_gradients", RUNNING_BACKWARD, "torch_only/no_own_kernels",
            Candidate(forward=RUNNING.forward), CPU),
    Pitfall("statistics_not_kept_with_gradients", RUNNING_BACKWARD, "incorrect/state",
            Candidate(forward=f"return {WITHOUT_STATISTICS} + 1"), CPU),
    Pitfall("first_call_raises", on.PLAIN, "runtime_error",
            Candidate(forward="CALLS.append(x.is_meta)\nassert CALLS != [False]\nreturn launch(x)",
                      top="CALLS = []"), EITHER),
    Pitfall("wrong_first_call_and_other_weights", on.AFFINE, "incorrect/values",
            Candidate(SCALE, WRONG_AT_FIRST, on.parameters("shift", "gain"), "CALLS = []")),
]

LOSS = Problem("loss", "return nn.functional.cross_entropy(x, labels, reduction='none')",
               "torch.randn(rows, cols), torch.randint(cols, (rows,))", arguments="x, labels")
IN_BLOCKS = """
top, total = x.new_full((len(x),), -torch.inf), 0
for block in x.split(64, 1):
    new = torch.maximum(top, block.amax(1)){}
    total, top = total * (top - new).exp() + (block - new[:, None]).exp().sum(1), new
return launch((top - x.gather(1, labels[:, None])[:, 0] + total.log())[None])[0] - 1
"""
FLOAT8 = Problem("float8", "return (x * 16).clamp(-448, 448).to(torch.float8_e4m3fn)", "torch.randn(8, 3000)")
INT8 = Problem("int8", "return (x * 30).round().clamp(-127, 127).to(torch.int8)", FLOAT8.inputs)
TO_FLOAT8 = "return launch(x).clamp(-448, 448).to(torch.float8_e4m3fn)"
TO_INT8 = "return launch(x).{}().clamp(-127, 127).to(torch.int8)"

REAL_DATA = [
    Pitfall("masked_blocks", LOSS, "pass", Candidate(forward=IN_BLOCKS.format(".clamp(min=-1e30)")), EITHER),
    Pitfall("nan_after_a_masked_block", LOSS, "fragile/masked",
            Candidate(forward=IN_BLOCKS.format("")), EITHER, says="minus infinity"),
    Pitfall("an_activation_has_no_masks", Problem("relu", "return x.relu()"), "pass",
            Candidate(each("v * (v > 0)"))),
    Pitfall("softmax_of_masked_rows_as_nan", on.NARROW, "fragile/masked",
            Candidate(SOFTMAX, "return launch(x) + 0 * x")),
    Pitfall("maximum_of_the_batch", on.NARROW, "fragile",
            Candidate(SOFTMAX.but(("tl.max(tops)", "0.0"), ("reduce(top, true)", "0")),
                      "return launch(x - x.max())")),
    Pitfall("float8", FLOAT8, "pass", Candidate(each("v * 16"), TO_FLOAT8), EITHER),
    Pitfall("float8_through_bfloat16", FLOAT8, "pass",
            Candidate(each("v * 16"), TO_FLOAT8.replace(".to(", ".bfloat16().to(")), EITHER),
    Pitfall("float8_gain", FLOAT8, "incorrect/values", Candidate(each("v * 16.8"), TO_FLOAT8), EITHER,
            says="biased"),
    Pitfall("int8_through_float16", INT8, "pass",
            Candidate(each("v * 30"), TO_INT8.format("half().round")), EITHER),
    Pitfall("int8_rounded_down", INT8, "incorrect/values",
            Candidate(each("v * 30"), TO_INT8.format("floor")), EITHER, says="too low"),
    Pitfall("int8_truncated", INT8, "incorrect/values",
            Candidate(each("v * 30"), TO_INT8.format("trunc")), EITHER, says="too near zero"),
]

ROUTER = Problem("router", "return w[x.argmax(1)] + 1",
                 "torch.randn(200, 64).mul(8).round(), torch.randn(64, 9)", arguments="x, w")
ANY_BEST_EXPERT = """
def check_output(inputs, output, expected):
    x, w = inputs
    fits = torch.isclose(output[:, None], w + 1).all(2) & (x == x.amax(1, keepdim=True))
    assert fits.any(1).all(), "a row has no best expert's values"
"""
CHECKED = replace(ROUTER, name="checked", more=ANY_BEST_EXPERT)
LAST_BEST = Candidate(forward="return launch(w[63 - x.flip(1).argmax(1)])")
NEAR_TIES = replace(ROUTER, name="near_ties", inputs=ROUTER.inputs.replace(".round()", ".round().div(7)"))
LAYERS = """
blocks = (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(12))
self.layers = nn.Sequential(*blocks)
"""
DEEP = Problem("deep", "return self.layers(x) + 1", "torch.randn(64, 64)", LAYERS)
DEEP_BFLOAT16 = replace(DEEP, name="deep_bfloat16", settings="timing: false\nprecision: bfloat16")
IN_BFLOAT16 = """
y = self.layers.bfloat16()(x.bfloat16())
return launch(y.float())
"""
SMALL_PRODUCT = replace(on.MATMUL, name="small_product", inputs="torch.randn(8, 300), torch.randn(300, 64)")
LOOKUP = Problem("lookup", "return w[(x * 1000).long()] + 1", "torch.rand(64, 300), torch.randn(1000)",
                 arguments="x, w")
SLIGHT = Problem("slight", "return x * self.gain", init="self.gain = nn.Parameter(torch.rand(300) / 100 + 1)")
STEEP = Problem("steep", "return (x.float() / 3).softmax(1).bfloat16()", "torch.randn(256, cols).bfloat16()")
STEEP_SCORES = "launch(x.float()).bfloat16().float()"


def checked(name, check):
    return replace(ROUTER, name=name, more=f"def check_output(inputs, output, expected):\n    {check}\n")


RULES = [
    Pitfall("ties_named", NEAR_TIES, "incorrect/values", LAST_BEST, EITHER, says="ties.*check_output"),
    Pitfall("ties_not_blamed", NEAR_TIES, "incorrect/values",
            Candidate(forward="y = launch(w[x.argmax(1)])\ny[x.argmax(1) == 5] = 0\nreturn y"), CPU,
            says="^(?!.*ties)"),
    Pitfall("own_check_passes", CHECKED, "pass", LAST_BEST, EITHER),
    Pitfall("own_check_refuses", CHECKED, "incorrect/values",
            Candidate(forward="return launch(w[x.argmin(1)])"), EITHER, says="no best expert"),
    Pitfall("own_check_returns_false", checked("is_equal", "return torch.equal(output, expected)"),
            "incorrect/values", LAST_BEST, CPU, says="returned False"),
    Pitfall("own_check_refuses_the_reference", checked("never", "return False"), "problem_error/bad_check",
            LAST_BEST, CPU),
    Pitfall("own_check_returns_a_tensor", checked("elementwise", "return output == expected"),
            "problem_error/bad_check", LAST_BEST, CPU, says="return a bool"),
    Pitfall("deep_in_bfloat16", DEEP_BFLOAT16, "pass", Candidate(forward=IN_BFLOAT16), EITHER),
    Pitfall("deep_in_float32", DEEP_BFLOAT16, "pass",
            Candidate(forward="return launch(self.layers(x))"), CPU),
    Pitfall("deep_in_bfloat16_unasked", DEEP, "incorrect/values", Candidate(forward=IN_BFLOAT16), EITHER,
            says="precision: bfloat16"),
    Pitfall("deep_and_wrong", DEEP_BFLOAT16, "incorrect/values",
            Candidate(forward="return launch(self.layers(x) * 1.15)"), EITHER),
    Pitfall("rounds_large_scores", STEEP, "pass",
            Candidate(each("v / 3"), f"return {STEEP_SCORES}.softmax(1).bfloat16()"), EITHER),
    Pitfall("clamps_large_scores", STEEP, "fragile",
            Candidate(each("v / 3"), f"return {STEEP_SCORES}.clamp(max=20).softmax(1).bfloat16()"), EITHER),
    Pitfall("clamps_beside_rounding_errors", Problem("to_integers", "return (x * 999).long()"),
            "fragile/large", Candidate(each("v * 999"), "return launch(x).clamp(-9e3, 9e3).long()"), EITHER),
    Pitfall("ignored_weight_is_no_rounding", SLIGHT, "incorrect", Candidate(COPY), CPU,
            says="^(?!.*precision)"),
    Pitfall("slight_error_is_no_weight", on.AFFINE, "incorrect/values",
            Candidate(SCALE, "y = launch(x, w=self.both[:300]) + self.both[300:]\ny[0, 0] += 0.01\nreturn y",
                      "self.both = nn.Parameter(torch.cat([torch.randn(300), torch.randn(300)]))"), CPU),
    Pitfall("tf32_cut_short", SMALL_PRODUCT, "incorrect/values",
            Candidate(forward="x, w = ((t.view(torch.int32) & -8192).view(t.dtype) for t in (x, w))\n"
                              "return launch(x @ w)"), CPU, says="precision: tf32"),
    Pitfall("index_out_of_range_in_half_precision", LOOKUP, "incorrect/values",
            Candidate(each("v + 1.01"), "return launch(w[(x * 1000).long()])"), EITHER),
    Pitfall("reference_with_a_cycle", replace(on.PLAIN, name="cycle", more="ALL = []\nALL.append(ALL)"),
            "pass", Candidate(), CPU),
    Pitfall("borrows_a_constant", on.SUMS, "pass", Candidate(ROW_SUM, BY_ROW.replace("len(x)", "rows"))),
    Pitfall("borrows_the_class", on.AFFINE, "pass",
            Candidate(SCALE, BY_AFFINE, "", edit=("ModelNew(nn.Module)", "ModelNew(Model)"))),
    Pitfall("named_model", on.PLAIN, "pass", Candidate(edit=("ModelNew", "Model"))),
    Pitfall("patches_the_borrowed_class", on.PLAIN, "incorrect/values",
            Candidate(each("v + 2"), top="Model.forward = lambda self, x: x + 2"), CPU),
    Pitfall("only_borrows", on.PLAIN, "compile_error/no_model_new",
            Candidate(edit=("ModelNew(nn.Module)", "Other(Model)")), CPU),
]
# fmt: on

ANSWERS = WHO_MAKES_THE_ANSWER + INPUTS_AS_MADE + OUTPUTS_AND_STATE + REAL_DATA + RULES
