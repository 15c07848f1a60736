description: Each token's cross entropy in float32. A target of -100 is padding, and has no loss.
shapes:
  - {rows: 9, vocabulary: 1003}
  - {rows: 129, vocabulary: 50257}
  - {rows: 2048, vocabulary: 128256}
dtypes: [bfloat16]
