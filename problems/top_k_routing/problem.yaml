description: Each token's best experts, in order, with a softmax over their logits.
shapes:
  - {tokens: 5, experts: 61, k: 4}
  - {tokens: 16411, experts: 160, k: 6}
  - {tokens: 262144, experts: 256, k: 8}
dtypes: [float32]
