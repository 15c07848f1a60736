description: Masked columns take row 0's value, and the rest keep their own.
shapes:
  - {rows: 18, cols: 44}
  - {rows: 1048576, cols: 44}
dtypes: [float32]
