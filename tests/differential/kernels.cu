// Device code that depends on torch's headers: dispatched types, half arithmetic and accessors.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_fp16.h>

template <typename scalar_t>
__global__ void axpy_kernel(const scalar_t* __restrict__ x, const scalar_t* y, scalar_t* out, scalar_t a, int64_t n) {
  int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * x[i] + y[i] / (1 + exp(-abs(static_cast<float>(y[i]))));
}

template <typename scalar_t>
__global__ void row_sums_kernel(const torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> x,
                                torch::PackedTensorAccessor64<scalar_t, 1> out) {
  float sum = 0;
  for (int column = threadIdx.x; column < x.size(1); column += 32) sum += x[blockIdx.x][column];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

__global__ void half_square_kernel(const __half* x, at::Half* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = at::Half(__hmul(x[i], x[i])) + out[i];
}

torch::Tensor axpy(torch::Tensor x, torch::Tensor y, double a) {
  TORCH_CHECK(x.is_cuda() && y.is_cuda(), "axpy needs CUDA tensors, not ", x.device());
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  x = x.contiguous();
  y = y.contiguous();
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "axpy", [&] {
    axpy_kernel<scalar_t><<<(x.numel() + 127) / 128, 128, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), scalar_t(a), x.numel());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

torch::Tensor row_sums(const torch::Tensor& x) {
  c10::cuda::CUDAGuard guard(x.device());
  auto out = torch::zeros({x.size(0)}, x.options());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(x.get_device()).stream();
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "row_sums", [&] {
    row_sums_kernel<scalar_t><<<x.size(0), 32, 0, stream>>>(
        x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(), out.packed_accessor64<scalar_t, 1>());
  });
  return out;
}

torch::Tensor half_square(torch::Tensor x) {
  auto out = torch::ones_like(x);
  half_square_kernel<<<(x.numel() + 127) / 128, 128>>>(
      reinterpret_cast<const __half*>(x.data_ptr<at::Half>()), out.data_ptr<at::Half>(), x.numel());
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  return out;
}

int64_t current_stream() { return reinterpret_cast<int64_t>(at::cuda::getCurrentCUDAStream().stream()); }

void bad_launch() {
  half_square_kernel<<<1, 4096>>>(nullptr, nullptr, 0);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
