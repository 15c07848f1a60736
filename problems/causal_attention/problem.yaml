description: Attention in which each position sees itself and those before it.
shapes:
  - {batch: 1, heads: 2, length: 37, dim: 64}
  - {batch: 2, heads: 12, length: 1237, dim: 64}
  - {batch: 2, heads: 32, length: 4096, dim: 128}
dtypes: [bfloat16]
# Two products, each over half of the square.
flops: 2 * batch * heads * length**2 * dim
