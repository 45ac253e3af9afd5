// About how much memory a plan keeps, counted from its tables.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "runtime/compile/program.h"

namespace aliquot::internal {

class PlanBytes {
 public:
  // The constants of `source`, from which the plan was made, are not the plan's.
  explicit PlanBytes(const Graph& source);

  void Add(const Program& program);  // Not the bodies that it runs.
  void Add(const Node& node);
  void Add(const Tensor& constant);  // Once for each storage.
  void AddBlockOf(size_t bytes);
  template <typename T>
  void AddBlock(const T& container) {
    AddBlockOf(container.capacity() * sizeof(typename T::value_type));
  }

  size_t total() const { return total_; }

 private:
  void Add(const std::string& text);

  absl::flat_hash_set<const void*> seen_;
  size_t total_ = 0;
};

}  // namespace aliquot::internal
