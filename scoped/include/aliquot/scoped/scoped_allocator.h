// Hands out slices of one backing, so that joining them and cutting the result copy nothing.
//
//   ScopedAllocatorMgr manager;
//   auto step = manager.GetContainer(/*step_id=*/1);
//   step->AddScope(10, *ScopeLayout::Unpadded(DType::kFloat32, {{3}, {4}}));
//   Tensor a = *step->AllocateField(11);       // Field i of scope s has the id s + 1 + i.
//   Tensor b = *step->AllocateField(12);
//   Tensor joined = *step->Concat(10, {a, b});  // Seven floats, no copy.
//   manager.Cleanup(1);                         // The tensors stay valid.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/scoped/tensor.h"

namespace aliquot {

namespace internal {
struct Backing;
struct Part;
struct Whole;
struct OrElse;
struct Unchecked {};
}  // namespace internal

// Where the fields of a scope lie in its backing. Cheap to copy.
class ScopeLayout {
 public:
  struct Field {
    Shape shape;
    size_t offset = 0;  // In bytes.
    size_t bytes = 0;
  };

  // Each field starts at a multiple of kAlignment, and the last is padded too, as in TensorFlow.
  // Fields may be empty. Both fail if there is no field or a size overflows.
  static absl::StatusOr<ScopeLayout> Padded(DType dtype, const std::vector<Shape>& shapes);
  // Each field starts where the one before it ends.
  static absl::StatusOr<ScopeLayout> Unpadded(DType dtype, const std::vector<Shape>& shapes);

  DType dtype() const { return dtype_; }
  const std::vector<Field>& fields() const { return *fields_; }
  size_t bytes() const { return bytes_; }  // Of the backing, padding included.
  int64_t elements() const { return static_cast<int64_t>(bytes_ / SizeOf(dtype_)); }

  // Not public. Fields may share bytes if they are not live together.
  ScopeLayout(internal::Unchecked, DType dtype, std::vector<Field> fields, size_t bytes);

 private:
  static absl::StatusOr<ScopeLayout> Aligned(DType dtype, const std::vector<Shape>& shapes,
                                             size_t alignment);

  DType dtype_;
  std::shared_ptr<const std::vector<Field>> fields_;
  size_t bytes_;
};

struct ScopeOptions {
  // After this many field allocations the scope lets go of its backing, which then lives as long as
  // its tensors do. The default is one for each field.
  std::optional<int> expected_call_count;
  // Nests the scope: its backing is this field of another scope, which has its type and size.
  std::optional<int64_t> parent_field;
};

// The scopes of one step. Every method may be called from any thread, and misuse returns an error.
// Tensors may outlive the container.
class ScopedAllocatorContainer {
 public:
  // `allocator` gives the backings, and must outlive the container and its tensors.
  explicit ScopedAllocatorContainer(Allocator& allocator = DefaultAllocator());
  ~ScopedAllocatorContainer();

  // Registers `scope_id`, and `scope_id + 1 + i` for each field i. The backing is allocated with
  // the first field. Fails if an id is negative or already taken in this step.
  absl::Status AddScope(int64_t scope_id, const ScopeLayout& layout,
                        const ScopeOptions& options = {});

  // The field, uninitialised, in its own shape or in another of the same size. Fails on an unknown
  // id, a field that was already handed out, and once the expected call count is used up.
  absl::StatusOr<Tensor> AllocateField(int64_t field_id);
  absl::StatusOr<Tensor> AllocateField(int64_t field_id, const Shape& shape);

  // A flat tensor with the values of `fields` at the scope's offsets, and zeros as padding. If they
  // lie there already it is a view; if not, they are copied, which `copied_bytes` counts. Move the
  // fields in to make the result exclusive.
  absl::StatusOr<Tensor> Concat(int64_t scope_id, std::vector<Tensor> fields);

  // Views of the fields' ranges of `joined`, which is any tensor of the scope's type and size.
  absl::StatusOr<std::vector<Tensor>> Split(int64_t scope_id, Tensor joined);

  size_t copied_bytes() const;

  // Not public: the same three for the executor, whose plan has the layouts. See planned_scopes.h.
  absl::Status AddScope(int64_t scope_id, internal::Backing backing, const ScopeLayout& layout);
  absl::StatusOr<Tensor> Concat(const internal::Whole& whole, internal::OrElse& or_else);
  absl::StatusOr<Tensor> Split(const internal::Part& part, internal::OrElse& or_else);

 private:
  friend class ScopedAllocatorMgr;
  struct State;
  std::unique_ptr<State> state_;
};

// Keeps a container for each step, so that concurrent steps may use the same ids. Thread-safe.
class ScopedAllocatorMgr {
 public:
  // `allocator` must outlive the manager, its containers and their tensors.
  explicit ScopedAllocatorMgr(Allocator& allocator = DefaultAllocator()) : allocator_(allocator) {}

  // The step's container, which is made on first use.
  std::shared_ptr<ScopedAllocatorContainer> GetContainer(int64_t step_id);

  // Ends a step: its scopes let go of their backings, whether or not every field was allocated.
  void Cleanup(int64_t step_id);

 private:
  Allocator& allocator_;
  // Guarded by one mutex that all managers share, and that `fork` waits for.
  std::map<int64_t, std::shared_ptr<ScopedAllocatorContainer>> containers_;
};

}  // namespace aliquot
