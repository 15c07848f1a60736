description: A numerically stable softmax over each row.
shapes:
  - {rows: 1823, cols: 781}
  - {rows: 4096, cols: 1024}
  - {rows: 4096, cols: 4096}
  - {rows: 4096, cols: 12672}
  - {rows: 48, cols: 1048576}
dtypes: [float32]
sweep:
  rows: 4096
  cols: 256:12672:128
