description: One step of decoding with grouped heads, which appends to a cache of sequences of many lengths.
shapes:
  - {batch: 3, heads: 4, kv_heads: 2, capacity: 139, dim: 64}
  - {batch: 13, heads: 28, kv_heads: 4, capacity: 1237, dim: 128}
  - {batch: 32, heads: 32, kv_heads: 8, capacity: 8192, dim: 128}
dtypes: [bfloat16]
# The caches are half full on average, and the rest need not be read.
flops: 2 * batch * heads * capacity * dim
bytes: batch * (kv_heads * (capacity + 4) + 2 * heads) * dim * itemsize
