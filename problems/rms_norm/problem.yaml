description: Adds a residual, and returns the sum both RMS-normalised and as it is.
shapes:
  - {rows: 3, cols: 203}
  - {rows: 1237, cols: 2880}
  - {rows: 16384, cols: 4096}
dtypes: [bfloat16]
