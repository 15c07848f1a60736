description: A linear layer with a bias, then GELU in its tanh form.
shapes:
  - {m: 7, n: 100, k: 75}
  - {m: 1237, n: 3080, k: 776}
  - {m: 4096, n: 16384, k: 4096}
dtypes: [bfloat16]
flops: 2 * m * n * k
bytes: (m * k + n * k + m * n + n) * itemsize
