description: The running sum along each row.
shapes:
  - {rows: 3, cols: 203}
  - {rows: 67, cols: 50257}
  - {rows: 8192, cols: 8192}
dtypes: [float32]
