description: Each token's best experts within its best groups, by biased sigmoid scores, and their weights.
shapes:
  - {tokens: 7, experts: 60, groups: 5, kept_groups: 3, k: 6}
  - {tokens: 16411, experts: 160, groups: 8, kept_groups: 3, k: 6}
  - {tokens: 131072, experts: 256, groups: 8, kept_groups: 4, k: 8}
# The logits and the bias in, and a float32 weight and an int64 number out for each choice.
bytes: tokens * experts * itemsize + 4 * experts + 12 * tokens * k
