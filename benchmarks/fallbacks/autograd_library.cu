// The heaviest parts of torch's front end: an autograd function, a module and the dispatcher.
#include <torch/extension.h>

__global__ void twice(float* x) { x[threadIdx.x] *= 2; }

struct Twice : torch::autograd::Function<Twice> {
  static torch::Tensor forward(torch::autograd::AutogradContext*, torch::Tensor x) {
    auto y = torch::empty_like(x).copy_(x);
    twice<<<1, 32>>>(y.data_ptr<float>());
    return y;
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext*, torch::autograd::tensor_list g) {
    return {g[0] * 2};
  }
};

torch::Tensor run(torch::Tensor x) { return torch::nn::ReLU()(Twice::apply(x)); }

TORCH_LIBRARY(fallbacks, m) { m.def("run", run); }
