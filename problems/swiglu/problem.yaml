description: The gate of a feed-forward block, SiLU of each row's first half times its second.
shapes:
  - {rows: 3, cols: 171}
  - {rows: 1237, cols: 2880}
  - {rows: 4096, cols: 14336}
dtypes: [bfloat16]
