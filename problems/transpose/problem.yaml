description: A matrix, transposed in memory.
shapes:
  - {rows: 37, cols: 203}
  - {rows: 1237, cols: 2885}
  - {rows: 8192, cols: 14336}
dtypes: [bfloat16]
