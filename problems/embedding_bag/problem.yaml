description: The sum of a table's rows for each bag of indices. Bags differ in size, and may be empty.
shapes:
  - {entries: 1000, dim: 37, bags: 19, mean_size: 3}
  - {entries: 100003, dim: 72, bags: 2051, mean_size: 20}
  - {entries: 1048576, dim: 128, bags: 32768, mean_size: 32}
dtypes: [float32]
# A row and an index for each lookup, and again for each bag.
bytes: bags * (mean_size + 1) * (dim * itemsize + 8)
