# KernelBench's seed, trial count and fixed tolerances, against the reference as written.
seed: 42
trials: 5
truth: reference
atol: {float32: 1e-4, float16: 1e-2, bfloat16: 1e-2}
rtol: {float32: 1e-4, float16: 1e-2, bfloat16: 1e-2}
stress: false
allow_torch_only: true
