description: Layer normalisation of each row, forward and backward.
shapes:
  - {rows: 5, cols: 203}
  - {rows: 1237, cols: 2880}
  - {rows: 16384, cols: 4096}
dtypes: [bfloat16]
backward: true
# Forward reads x and writes y. Backward reads x and the gradient of y, and writes that of x.
bytes: 5 * rows * cols * itemsize
