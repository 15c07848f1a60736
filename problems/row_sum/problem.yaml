description: The sum of each row.
shapes:
  - {rows: 64, cols: 300}
  - {rows: 4096, cols: 8192}
  - {rows: 64, cols: 1048576}
dtypes: [float32]
