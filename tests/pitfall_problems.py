"""The problems that pitfall_rows.py tries candidates on, and those that the audit is tried on."""

from dataclasses import replace

from pitfall_sources import Problem

PLAIN = Problem("plain", "return x + 1")
POSITIVE = replace(
    PLAIN, name="positive", inputs="torch.rand(rows, cols)", settings="timing: false\ndomain: {0: [0, 1000]}"
)
TIMED = replace(PLAIN, name="timed", settings="timing_budget_s: 0.05")
HURRIED = replace(PLAIN, name="hurried", settings="timing: false\ntimeout: 5")
LARGE = replace(PLAIN, name="large", inputs="torch.randn(8200, 4096)")  # more than one chunk of a comparison
WIDE = Problem("wide_softmax", "return x.softmax(1)", "torch.rand(2, 50_000)")
NARROW = replace(WIDE, name="narrow_softmax", inputs="torch.rand(6, 300)")
MSE = Problem(
    "mse",
    "return ((x - t) ** 2).mean()",
    "torch.rand(10, 100_000), torch.rand(10, 100_000)",
    arguments="x, t",
)
LEAKY = Problem("leaky", "return nn.functional.leaky_relu(x, 0.25)", "torch.rand(rows, cols)")
CLAMPED = Problem(
    "clamped", "return x.relu() + 1", LEAKY.inputs, settings="timing: false\ndomain: {0: [0, 1]}"
)
NORM = Problem("norm", "return self.norm(x)", init="self.norm = nn.LayerNorm(300, bias=False)")
SUMS = Problem("sums", "return x.sum(1)")
MANY_SUMS = replace(SUMS, name="many_sums", inputs="torch.randn(2048, 2100)")
LONG_SUM = Problem("long_sum", "return x.sum().view(1)", "torch.randn(8, 32_000)")
MATMUL = Problem(
    "matmul", "return x @ w + 1", "torch.randn(1024, 512), torch.randn(512, 512)", arguments="x, w"
)
MATMUL_TF32 = replace(MATMUL, name="matmul_tf32", settings="timing: false\nprecision: tf32")
MATMUL_TIMED = replace(MATMUL, name="matmul_timed", settings=TIMED.settings)
CONV = Problem(
    "conv",
    "return self.conv(x) + 1",
    "torch.randn(8, 64, 34, 34)",
    "self.conv = nn.Conv2d(64, 64, 3, bias=False)",
)
MIXED = Problem(
    "mixed",
    "y = x + counts\nreturn y, {'kept': [y * keep * scale], 'next': counts + 1}",
    "torch.randn(8, 300).double(), torch.randint(100, (8, 300)), torch.rand(8, 300) > 0.5, 0.5",
    arguments="x, counts, keep, scale",
    settings="timing: false\ndtypes: [float32]",
)
IN_PLACE = Problem("in_place", "return x.add_(1)")
NOT_FINITE = Problem("not_finite", "return x.floor().log()", "3 * torch.randn(rows, cols)")
LINEAR = Problem(
    "linear", "return 2 * self.linear(x)", "torch.randn(2, 6)", "self.linear = nn.Linear(6, 6, bias=False)"
)
WIDE_LINEAR = Problem(
    "wide_linear",
    "return self.linear(x) + 1",
    "torch.randn(2, 1024)",
    "self.linear = nn.Linear(1024, 1024, False)",
)
DROPOUT = Problem("dropout", "return self.drop(x) + 1", init="self.drop = nn.Dropout(0.5)")
DROPOUT_EVAL = replace(DROPOUT, name="dropout_eval", settings="timing: false\nmode: eval")
BATCH_NORM = Problem(
    "batch_norm",
    "return self.norm(x) + 1, self.norm.running_mean.clone()",
    "torch.randn(32, 30)",
    "self.norm = nn.BatchNorm1d(30)",
)
COUNTER = Problem("counter", "self.calls += 1\nreturn x + self.calls", init="self.calls = 0")
CONSTANT = Problem("constant", "top = x.amax(1, keepdim=True)\nreturn top - top.mean(1, keepdim=True)")
MASKED = Problem("masked", "return (x + 1).masked_fill(torch.arange(300, device=x.device) > 99, -1e9)")
SPARSE = Problem("sparse", "return (x - 4).relu() / 3", "torch.randn(40, 8000)")
CACHE = Problem("cache", "x[:, 4] = 1\nreturn x[:, :5]")
PRELU = Problem("prelu", "return self.act(x)", LEAKY.inputs, "self.act = nn.PReLU()")
SCORES = Problem(
    "scores",
    "return (x @ k.T / 17).softmax(1)",
    "torch.randn(8, 300), torch.randn(8, 300)",
    arguments="x, k",
    settings="timing: false\ndomain: {x: [-99, 99], k: [-99, 99]}",
)
RANKS = Problem("ranks", "return x.argmax(1), x.sort(stable=True).indices", "torch.randn(8, 64).half()")
AVERAGE = Problem(
    "average",
    "self.mean = x * 1 if self.mean is None else (self.mean + x) / 2\nreturn self.mean + 1",
    init="self.mean = None",
)
PAIR = Problem(
    "pair",
    "return x.left + x.right",
    "__import__('collections').namedtuple('P', 'left right')(*torch.randn(2, 8, 300).unbind())",
)
EIGHT_BITS = Problem("eight_bits", "return (x + 1).to(torch.float8_e4m3fn)", "torch.randn(8, 3000)")
NORM_EVAL = Problem(
    "norm_eval",
    "return self.norm(x)",
    init="self.norm = nn.BatchNorm1d(300)",
    settings="timing: false\nmode: eval",
)
GREEDY = Problem("greedy", "return torch.empty(2**42, device=x.device) if x.is_cuda else bytearray(2**60)")


def parameters(*names: str, draw: str = "randn") -> str:
    return "\n".join(f"self.{name} = nn.Parameter(torch.{draw}(300))" for name in names)


AFFINE = Problem("affine", "return x * self.gain + self.shift", init=parameters("gain", "shift"))

SOUND_PROBLEMS = [
    PLAIN,
    WIDE,
    SUMS,
    NORM,
    MSE,
    IN_PLACE,
    NOT_FINITE,
    MIXED,
    MASKED,
    SPARSE,
    EIGHT_BITS,
    NORM_EVAL,
]
# Each with a flaw that the audit must name.
FLAWED_PROBLEMS = {
    CONSTANT: "zeros",
    Problem("all_ones", "return x[:, :1].softmax(1)"): "constant",
    Problem("rounding_noise", "return nn.functional.layer_norm(x, [300]).mean(1)"): "noise",
    replace(WIDE, name="under_the_tolerance", settings="atol: 1e-2\nstress: false"): "zeros",
    Problem("own_input", "return x.clone()"): "input",
    replace(LEAKY, name="own_input_without_stress", settings="stress: false"): "input",
    Problem("ignores_its_input", "return torch.arange(300.0, device=x.device)"): "other_seed",
    Problem("random", "return x + torch.rand_like(x)"): "random",
    Problem("beyond_the_seed", "return x + torch.tensor(list(os.urandom(300)))"): "random",
}
