description: Rotary position embedding of queries and keys, each head split into halves.
shapes:
  - {tokens: 3, query_heads: 6, key_heads: 3, dim: 40}
  - {tokens: 1237, query_heads: 28, key_heads: 4, dim: 96}
  - {tokens: 16384, query_heads: 32, key_heads: 8, dim: 128}
dtypes: [bfloat16]
