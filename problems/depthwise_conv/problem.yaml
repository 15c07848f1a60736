description: A causal depthwise convolution of width 4, then SiLU, as in a state-space block.
shapes:
  - {batch: 2, channels: 5, length: 37}
  - {batch: 3, channels: 1536, length: 1237}
  - {batch: 4, channels: 5120, length: 4096}
dtypes: [bfloat16]
