# Every setting, at its default. This file applies when no --config is given.
# docs/settings.md gives the values that each takes.
# Precedence, weakest first: defaults, the config, a problem's problem.yaml, flags.

# --- The whole run. A problem.yaml cannot set these. ---

# auto is a GPU if there is one, and cuda is every GPU.
device: auto
# Builds and judges on a Ray cluster: its HOST:PORT, auto for the one that this machine is in, or local to
# start one. null uses this machine, without Ray.
ray: null
# Builds at a time. null uses every core.
jobs: null
# Solutions that are checked on one GPU at a time, as its memory allows. Each is timed alone. null is one for
# every two cores, up to 8.
gpu_jobs: null
# Seconds allowed for one build.
build_timeout: 600
# Builds every extension with PyTorch's own headers instead of taking the fast path.
stock_build: false
# Size of the build cache, above which the entries unused for longest are removed.
cache_limit_gb: 10
# What to time beside the solutions: compile, jit, or files in a problem's baselines/.
baselines: []
# Keeps candidates, compilers and references from the network and from other files, and limits what they use.
confine: true
# false frees only the judge, which runs the references. `serve` always confines it.
confine_judge: true
# More that candidates, references and compilers may read. In a config, a relative path starts from that
# file's folder.
readable: []
# The memory that one worker, compiler or judge may use, with all that it starts. null is half of the
# machine's, and nine tenths for a judge.
memory_limit_gb: null
# The disk space that one worker, compiler or judge may use.
disk_limit_gb: 8
# The processes that one worker, compiler or judge may have.
process_limit: 512
# Runs each candidate under compute-sanitizer. Slow.
sanitize: false
# true judges each draft of a raw answer as its own row, and false the last complete one.
all_drafts: false
# Also gives each row of a problem set that set's own verdict. That judges some twice.
lenient: true

# --- Checking ---

# kernelbench compares outputs only: no guard bands, repeats or look at the inputs.
protocol: strict
# Runs every problem in this dtype. null leaves that to the problem.
dtype: null
# fast draws large tensors on the GPU. kernelbench draws them with its seeds, on the CPU.
draws: fast
# Inputs and weights are drawn from this seed.
seed: 42
# Sets of inputs that each case is checked on.
trials: 3
# Seconds that a candidate may run before it is stopped. Building does not count.
timeout: 60
# An element is right when `abs(output - expected) <= atol + rtol * abs(expected)`. Give a number, or one a
# dtype: {float32: 1e-4, float16: 1e-2}. null lets the judge choose.
atol: null
# The relative tolerance, given as atol is.
rtol: null
# Where expected outputs come from. precise is the reference in higher precision, where that can run.
# reference is the reference as written.
truth: precise
# The arithmetic that a candidate may use. native is that of the case's dtype.
precision: native
# The mode of both models. A new nn.Module is in train mode.
mode: train
# Makes a call the forward and the backward pass. Gradients are checked, and both timed.
backward: false
# After the problem's inputs, tries signed, scaled and uneven ones, and changed weights.
stress: true
# The values that inputs may take, by name or position: {x: [0, 1]}. Stress trials stay inside. null leaves a
# side open.
domain: {}
# Scores a right answer that ran none of its own kernels, and does not fail it.
allow_torch_only: false
# With no GPU, an interpreter checks only cases with at most this many inputs and weights.
interpreter_max_elements: 2000000

# --- Timing ---

# false checks without timing.
timing: true
# Where the reference's output is dense and a candidate's is laid out otherwise, dense times the conversion
# with the candidate, and any does not.
layout: dense
# Leaves out the flush, so a call finds its inputs and weights in L2 as far as they fit.
warm_l2: false
# A round times both the reference and the candidate. Timing stops after this many once the speedup's interval
# is within 0.5%.
min_rounds: 5
# Timing stops after this many rounds in any case.
max_rounds: 20
# Seconds of timing for one result, after which no round beyond the third starts. Disturbed calls earn up to
# 1.5 s more on a GPU, and 5 s on the CPU.
timing_budget_s: 0.5
# A difference smaller than this is a tie.
min_effect_percent: 1
