# KernelBench's protocol: its seed, trials, draws and fixed tolerances, against the reference as written.
protocol: kernelbench
draws: kernelbench
seed: 42
trials: 5
truth: reference
atol: {float32: 1e-4, float16: 1e-2, bfloat16: 1e-2}
rtol: {float32: 1e-4, float16: 1e-2, bfloat16: 1e-2}
stress: false
allow_torch_only: true
