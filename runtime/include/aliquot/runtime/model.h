// A graph made ready to run.
//
//   Model model = *Model::Create(*ImportOnnx("net.onnx"));
//   StepResult result = *model.Run({{"image", image}});
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/allocator/events.h"
#include "aliquot/runtime/graph.h"

namespace aliquot {

namespace internal {
struct ModelState;
}

// Which cuts to take. A cut runs part of the graph piece by piece, to lower the peak.
enum class Prefer : uint8_t {
  kSpeed,   // Those that cost next to nothing.
  kMemory,  // All that lower the peak.
};

struct ModelOptions {
  int threads = 1;  // For each step.
  Prefer prefer = Prefer::kSpeed;
  // Caps `arena_bytes + unplanned_bytes` of each step. Further cuts are taken until the step fits;
  // if it cannot, Run fails with kResourceExhausted and says what holds the memory.
  std::optional<size_t> memory_limit;

  // The three kinds of sharing. None changes a bit of the result.
  bool alias = true;    // Concat, Split, Slice and Reshape as views.
  bool forward = true;  // Outputs written over inputs.
  bool plan = true;     // One planned arena.

  // Gives arenas, outputs and unplanned tensors. It must outlive the model and its outputs.
  Allocator* allocator = &DefaultAllocator();
  int max_cached_plans = 8;  // Sets of input shapes; the least recently used goes first.

  // Independent CollectiveReduce nodes are merged into buckets of at most this size. Parallel
  // nodes of the coefficient-wise ops named here are merged too.
  size_t bucket_bytes = size_t{128} << 20;
  std::vector<std::string> coalesce_ops;

  // Caps the sum of the weights, the plans, all states, and the arenas and unplanned tensors of all
  // steps. Steps that do not fit side by side take turns. A model that cannot fit is refused when
  // it is made, with the least that it needs.
  std::optional<size_t> total_memory_limit;
  size_t max_cache_bytes = size_t{16} << 20;  // For plans.
  // If not empty, a folder in which the packed weights are kept, and from which they are mapped.
  std::string cache_dir;
  // If not null, holds the weights that are not mapped. It must outlive the model.
  Allocator* weight_allocator = nullptr;
  // The most of the mapped weights that is resident at a time. It needs `cache_dir`.
  std::optional<size_t> weight_window;
  // If not, each step gives its arena back to `allocator`. That suits one which reuses idle pages
  // and lets them go in time, such as an Arena that several models share.
  bool keep_arenas = true;
  // If not null, gives the arenas in place of `allocator`. It must outlive the model.
  Allocator* arena_allocator = nullptr;
  // Makes the draws of Random ops repeat from load to load.
  std::optional<uint64_t> seed;
  // Ends the load with kCancelled. It has no bearing on steps.
  std::stop_token stop;
};

// What one step did, and what its model held. Inputs and outputs are only in `resident_bytes`.
struct StepStats {
  size_t arena_bytes = 0;          // The planned arena: activations, layout copies and scratch.
  size_t unplanned_bytes = 0;      // The peak of such memory from anywhere else.
  size_t live_bytes = 0;           // The peak of bytes live at once.
  size_t copied_bytes = 0;         // Moved to carry out Concat, Split and Slice.
  size_t output_copied_bytes = 0;  // Moved to hand over outputs that had no storage of their own.
  int64_t forwarded = 0;           // Outputs written over an input.
  int64_t collectives = 0;         // Ops with side effects that ran: all-reduces.
  size_t weight_bytes = 0;         // Constants in the process's own memory.
  size_t mapped_bytes = 0;         // Constants mapped from `cache_dir`, resident or not.
  size_t state_bytes = 0;          // The state, as far as it is written.
  size_t cache_bytes = 0;          // Plans.
  size_t resident_bytes = 0;       // The peak of the whole process, as the system counts it.
  double plan_ms = 0;              // The time that went on planning.
  size_t narrowed_bytes = 0;  // Saved by holding float32 weights in 16 bits, where those are exact.
};

struct StepResult {
  std::vector<Tensor> outputs;  // The caller's own, in the order of the graph's outputs.
  StepStats stats;
};

using Feeds = std::map<std::string, Tensor, std::less<>>;

struct RunOptions {
  // Empty, or one for each output: a buffer of its type and shape to write into, or null. They may
  // overlap neither one another nor a feed. After a failed step their contents are unspecified.
  std::vector<Tensor> outputs;
  EventSink* events = nullptr;  // Used only during the call. If it throws, the step fails.
  // Ends the step with kCancelled, before its next node or iteration.
  std::stop_token stop;
  bool measure_process = true;  // If not, `resident_bytes` is 0, which spares a system call.
};

// Immutable once made: any number of threads may call Run at once, each with an arena of its own.
class Model {
 public:
  struct Input {
    std::string name;
    DType dtype = DType::kFloat32;
    std::optional<Shape> shape;  // As in GraphInput.
    std::vector<std::string> dim_names;
    bool required = true;      // Not if it has a fallback, or no output depends on it.
    bool has_default = false;  // Whether it has a fallback.
  };

  using Output = DeclaredOutput;

  // Checks the graph, folds its constants and packs its weights. Fails on a cycle or a malformed
  // node, and names all the unknown ops at once.
  static absl::StatusOr<Model> Create(Graph graph, ModelOptions options = {});
  // The same for an ONNX file or a GraphDef.
  static absl::StatusOr<Model> Load(const std::string& path, ModelOptions options = {});
  // The same for the bytes of an ONNX file without external data, which are not kept.
  static absl::StatusOr<Model> LoadBytes(std::span<const std::byte> onnx,
                                         ModelOptions options = {});

  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  const std::vector<Input>& inputs() const;
  const std::vector<Output>& outputs() const;
  const std::vector<std::string>& output_names() const;
  const Metadata& metadata() const;
  // What went wrong in loading without stopping it, such as a `cache_dir` that cannot be written.
  const std::vector<std::string>& warnings() const;

  // Runs one step. The feeds are only read. The first step with new shapes also plans for them.
  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& options = {}) const;

  // Gives back the arenas and plans that no step is using. Returns the bytes of the arenas.
  size_t Trim() const;

 private:
  friend struct internal::ModelState;
  explicit Model(std::unique_ptr<internal::ModelState> state);

  std::unique_ptr<internal::ModelState> state_;
};

}  // namespace aliquot
