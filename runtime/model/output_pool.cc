#include "runtime/model/output_pool.h"

#include <atomic>

#include "runtime/model/model_state.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// Holds one block or none. Whichever thread drops an output puts its block here.
class OutputPool::Spare {
 public:
  ~Spare() { Exchange(nullptr); }

  std::unique_ptr<Tensor> Exchange(std::unique_ptr<Tensor> block) {
    return std::unique_ptr<Tensor>(block_.exchange(block.release()));
  }

 private:
  std::atomic<Tensor*> block_ = nullptr;
};

// Null if the output is too small to matter, or there is no memory to spare.
Tensor OutputPool::Output::Take(const TensorType& type, Allocator& allocator) {
  constexpr size_t kLeastBytes = size_t{16} << 10;
  const size_t bytes = type.bytes();
  if (bytes < kLeastBytes) return {};
  std::shared_ptr<Spare> home = spare.lock();
  if (!home) spare = home = std::make_shared<Spare>();
  std::unique_ptr<Tensor> block = home->Exchange(nullptr);
  if (!block || block->bytes() < bytes || block->bytes() > 2 * bytes) {
    block.reset();
    absl::StatusOr<Tensor> ample =
        Tensor::Allocate(DType::kUint8, {static_cast<int64_t>(bytes + bytes / 4)}, allocator);
    if (!ample.ok()) return {};
    block = std::make_unique<Tensor>(*std::move(ample));
  }
  const std::shared_ptr<Tensor> loan(block.release(), [home = std::move(home)](Tensor* dropped) {
    home->Exchange(std::unique_ptr<Tensor>(dropped));
  });
  return Storage::Adopt(Storage::BorrowTensor(type.dtype, type.shape, bytes, loan->raw(), loan))
      ->Claim(0, type.dtype, type.shape);
}

std::vector<Tensor> OutputPool::Fill(const ModelState& model, const Program& program,
                                     std::vector<Tensor> buffers) {
  const Lock lock(mutex_);
  if (!outputs_) {
    const StatePairs pairs = FindPairs(model.graph, model.output_names);
    outputs_.emplace();
    for (size_t i = 0; i < model.output_names.size(); ++i) {
      if (pairs.contains(model.output_names[i])) outputs_->push_back({i});
    }
  }
  for (Output& output : *outputs_) {
    buffers.resize(program.outputs.size());
    const auto& type = program.graph.values[program.outputs[output.index].value].type;
    Tensor& buffer = buffers[output.index];
    if (type && !buffer) buffer = output.Take(*type, *model.options.allocator);
  }
  return buffers;
}

size_t OutputPool::Trim() {
  const Lock lock(mutex_);
  size_t bytes = 0;
  if (!outputs_) return 0;
  for (const Output& output : *outputs_) {
    const std::shared_ptr<Spare> spare = output.spare.lock();
    const std::unique_ptr<Tensor> block = spare ? spare->Exchange(nullptr) : nullptr;
    bytes += block ? block->bytes() : 0;
  }
  return bytes;
}

}  // namespace aliquot::internal
