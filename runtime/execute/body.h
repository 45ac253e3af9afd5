// The programs of nested graphs. A node runs its body as a step of its own, in its scratch, so the
// planner places a whole body as one block, and bodies that never run together overlay one another.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include <absl/functional/function_ref.h>

#include "aliquot/runtime/model.h"
#include "runtime/compile/program.h"

namespace aliquot::internal {

// Makes `options` those with which the calling thread compiles bodies, since `prepare` is not told
// them. They must outlive it.
class BodyOptions {
 public:
  explicit BodyOptions(const ModelOptions& options);
  ~BodyOptions();
  BodyOptions(const BodyOptions&) = delete;
  BodyOptions& operator=(const BodyOptions&) = delete;

 private:
  const ModelOptions* const outer_;
};

struct BodyInput {
  TensorType type;
  Tensor value;  // If not null, the program is for this value alone.
};

// Both are thread-safe, and keep their programs in the model's CodeCache.

// Takes a body as it was loaded through the passes that need shapes, after `edit`, which `variant`
// names.
absl::StatusOr<std::shared_ptr<const Program>> SpecializeBody(
    const std::shared_ptr<const Graph>& body, std::span<const BodyInput> inputs,
    std::string_view variant = "", absl::FunctionRef<void(Graph&)> edit = [](Graph&) {});

// For a body that a pass made, and has settled.
absl::StatusOr<std::shared_ptr<const Program>> CompileBody(
    const std::shared_ptr<const Graph>& body);

// Makes an input of a graph a constant. An input that nothing reads takes its place.
void BindInput(Graph& graph, size_t input, Tensor value);

}  // namespace aliquot::internal
