// Three CUDA kernels write the fields of one scope, so their concatenation needs no copy.
//
//   nvcc -std=c++20 join_kernels.cu $(pkg-config --cflags --libs aliquot)
#include <aliquot/allocator/status.h>
#include <aliquot/scoped/scoped_allocator.h>
#include <cuda_runtime.h>

#include <cstdlib>
#include <iostream>
#include <vector>

using namespace aliquot;

namespace {

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::cerr << "CUDA: " << cudaGetErrorString(error) << '\n';
  std::exit(1);
}

// Blocks, copies, fills and kernels all go to one stream, so bytes may be reused as soon as their
// handles are gone, even if the kernels that use them have not yet run.
class StreamAllocator final : public Allocator {
 public:
  explicit StreamAllocator(cudaStream_t stream) : stream_(stream), access_(stream) {}

  void* Allocate(size_t bytes, size_t alignment) override {
    constexpr size_t kCudaAlignment = 256;
    void* block = nullptr;
    if (alignment > kCudaAlignment) return nullptr;
    return cudaMallocAsync(&block, bytes > 0 ? bytes : 1, stream_) == cudaSuccess ? block : nullptr;
  }
  void Deallocate(void* block, size_t /*bytes*/, size_t /*alignment*/) override {
    Check(cudaFreeAsync(block, stream_));
  }
  DeviceAccess* device_access() const override { return &access_; }

 private:
  class Access final : public DeviceAccess {
   public:
    explicit Access(cudaStream_t stream) : stream_(stream) {}

    void Copy(void* to, const void* from, size_t bytes) override {
      Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
      if (!IsOnDevice(to) || !IsOnDevice(from)) Check(cudaStreamSynchronize(stream_));
    }
    void Fill(void* to, uint8_t value, size_t bytes) override {
      Check(cudaMemsetAsync(to, value, bytes, stream_));
    }

   private:
    static bool IsOnDevice(const void* address) {
      cudaPointerAttributes attributes{};
      Check(cudaPointerGetAttributes(&attributes, address));
      return attributes.type == cudaMemoryTypeDevice;
    }

    cudaStream_t stream_;
  };

  cudaStream_t stream_;
  mutable Access access_;
};

__device__ int ThreadIndex() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void Negate(const float* x, float* y, int count) {
  if (const int i = ThreadIndex(); i < count) y[i] = -x[i];
}
__global__ void Double(const float* x, float* y, int count) {
  if (const int i = ThreadIndex(); i < count) y[i] = 2 * x[i];
}
__global__ void Square(const float* x, float* y, int count) {
  if (const int i = ThreadIndex(); i < count) y[i] = x[i] * x[i];
}

// -x, 2x and x squared, end to end, in the host's memory.
absl::StatusOr<Tensor> JoinKernels(const std::vector<float>& values, cudaStream_t stream) {
  constexpr int kThreads = 256;
  const int count = static_cast<int>(values.size());
  const Shape shape = {count};
  StreamAllocator device(stream);
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor on_host, Tensor::FromValues(shape, values));
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor x, on_host.Clone(device));

  ScopedAllocatorContainer step(device);
  ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout,
                           ScopeLayout::Unpadded(DType::kFloat32, {shape, shape, shape}));
  ALIQUOT_RETURN_IF_ERROR(step.AddScope(0, layout));
  std::vector<Tensor> fields;
  for (const auto kernel : {Negate, Double, Square}) {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor y, step.AllocateField(1 + std::ssize(fields)));
    kernel<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(x.data<float>(),
                                                                       y.data<float>(), count);
    Check(cudaGetLastError());
    fields.push_back(std::move(y));
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor joined, step.Concat(0, std::move(fields)));
  if (step.copied_bytes() > 0) return absl::InternalError("the join copied");
  return joined.Clone();
}

}  // namespace

int main() {
  if (int devices = 0; cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::cerr << "there is no GPU\n";
    return 77;
  }
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreate(&stream));
  const absl::StatusOr<Tensor> joined = JoinKernels({1, 2, 3}, stream);
  Check(cudaStreamDestroy(stream));
  if (!joined.ok()) {
    std::cerr << joined.status() << '\n';
    return 1;
  }
  for (const float value : joined->values<float>()) std::cout << value << '\n';
}
