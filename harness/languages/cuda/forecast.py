"""Guesses from a candidate's text whether its build will be long. A wrong guess only changes an order."""

import re

# What the stand-in leaves out, and the libraries of templates that take long on either path.
_SLOW = re.compile(
    r"torch::(?:nn|autograd|jit)::|TORCH_LIBRARY|TensorIterator|is_python_module\s*=\s*False"
    r"""|include\s*[<"](?:ATen/(?!ATen\.h|Dispatch\.h|cuda/CUDAContext\.h)|cutlass/|cute/|kittens|cub/|thrust/)"""
)


def may_build_slowly(source: str) -> bool:
    return bool(_SLOW.search(source))
