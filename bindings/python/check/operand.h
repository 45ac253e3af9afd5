// A tensor that an op takes or returns.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bindings/python/check/elements.h"

namespace aliquot::python {

struct Operand {
  // Those that have elements, all within their storage.
  static std::vector<Operand> All(std::span<const TorchTensor> tensors);

  // Such as "argument 'tensors[1]'".
  std::string NameAsInput(const TorchSchema& schema) const;
  std::string NameAsResult(const TorchSchema& schema) const;

  // Its elements if its storage were this one; none if they would not fit.
  std::optional<Elements> In(std::span<const std::byte> other_storage) const;

  int argument;
  int item;
  TorchIdentity identity;
  std::span<const std::byte> storage;
  bool shared;  // With other processes.
  // Processes that train one model in shared memory change its weights at any time, on purpose.
  bool is_shared_weight;
  Elements elements;
};

// An operand after its call, which does not keep its memory. Using or dropping it may take the GIL.
struct WeakOperand {
  void IfAlive(absl::FunctionRef<void(const Elements&)> visit) const;

  Operand operand;
  std::unique_ptr<TorchWeakTensor> weak;
};

// Remembers what a tensor holds: a small one exactly, and a large one by a digest of each KiB.
class Imprint {
 public:
  explicit Imprint(const Elements& tensor);

  // `tensor` must have the layout that it had.
  std::optional<ByteOffsets> FindChange(const Elements& tensor) const;

  size_t held_bytes() const { return copy_.size() + digests_.size() * sizeof(size_t); }

 private:
  std::string copy_;
  std::vector<size_t> digests_;
};

// The elements of `tensor` from the first to the last in which `bytes` at `now` differ from `then`.
std::optional<ByteOffsets> FindDifference(const Elements& tensor, const std::byte* now,
                                          const void* then, size_t bytes);

}  // namespace aliquot::python
