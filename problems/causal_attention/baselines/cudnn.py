"""PyTorch's attention, held to cuDNN's fused kernel."""

from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
