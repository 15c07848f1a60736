description: A matrix product in FP8, with scales for 1x128 blocks of x and 128x128 blocks of the weight.
shapes:
  - {m: 37, n: 200, k: 256}
  - {m: 1237, n: 2112, k: 7168}
  - {m: 4096, n: 7168, k: 16384}
flops: 2 * m * n * k
# A byte for each code, four for each scale and two for each output.
bytes: (m + n) * k + 4 * (m + n / 128) * k / 128 + 2 * m * n
domain: {x_scales: [0, .inf], weight_scales: [0, .inf]}
