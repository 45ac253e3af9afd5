// How to add an op.
//
//   absl::StatusOr<Kernel> PrepareTwice(PrepareContext& node) {
//     if (node.input(0).dtype != DType::kFloat32) return Unsupported("needs float32");
//     node.SetOutput(0, DType::kFloat32, node.input(0).shape);
//     return Kernel([](KernelContext& context) -> absl::Status {
//       ALIQUOT_ASSIGN_OR_RETURN(Tensor* y, context.ForwardInputOrAllocateOutput(0));
//       const float* x = context.input(0).data<float>();
//       for (int64_t i = 0; i < y->elements(); ++i) y->data<float>()[i] = 2 * x[i];
//       return absl::OkStatus();
//     });
//   }
//   const bool kTwice =
//       RegisterOp({.name = "Twice", .forwards = {{0, 0}}, .prepare = PrepareTwice});
#pragma once

#include <functional>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>

#include "aliquot/allocator/status.h"
#include "aliquot/runtime/graph.h"

namespace aliquot {

namespace internal {
class Step;
struct BandContext;
struct Context;
struct Instruction;
struct PreparedNode;
}  // namespace internal

// What a kernel sees of one node in one step. It and its tensors are valid during the call only.
// Tensors are dense and aligned for their element type, no more: a slice may start anywhere, and
// the bytes on either side of it may be live.
class KernelContext {
 public:
  int num_inputs() const;
  // Null if left out. It stays readable after it is forwarded, when it is the output's bytes.
  const Tensor& input(int index) const;

  // The output, uninitialised, with the type that `prepare` gave it. Fails if memory runs out.
  absl::StatusOr<Tensor*> AllocateOutput(int output);

  // Makes the output take the input's bytes and returns kNone, or says why it may not.
  Reason ForwardInputToOutput(int input, int output);

  // Tries each input that the op declares for this output, then allocates.
  absl::StatusOr<Tensor*> ForwardInputOrAllocateOutput(int output);

  // An output that was allocated or forwarded; otherwise null.
  Tensor& output(int index);

  // Cuts a bounded output down to its first elements.
  absl::Status ShrinkOutput(int output, Shape shape);

  // The memory that `prepare` asked for: uninitialised, and aligned to kAlignment.
  std::span<std::byte> scratch();

  // Counts bytes that the kernel moves to carry out a Concat, Split or Slice.
  void RecordCopy(size_t bytes, Reason reason);

  int threads() const;

 private:
  friend class internal::Step;
  KernelContext(internal::Step& step, const internal::Instruction& instruction)
      : step_(step), instruction_(instruction) {}

  internal::Step& step_;
  const internal::Instruction& instruction_;
};

// Computes one node. Concurrent steps call it at once. It is not called if every output is empty,
// unless the op has side effects.
using Kernel = std::function<absl::Status(KernelContext&)>;

// What `prepare` sees of a node, and where it states the node's outputs. Valid during the call
// only.
class PrepareContext {
 public:
  int num_inputs() const { return static_cast<int>(inputs_.size()); }
  int num_outputs() const { return static_cast<int>(node_.outputs.size()); }
  bool has_input(int index) const { return index < num_inputs() && inputs_[index] != nullptr; }
  bool has_output(int index) const {
    return index < num_outputs() && node_.outputs[index] != kNoValue;
  }
  const TensorType& input(int index) const { return *inputs_[index]; }
  int threads() const;

  const Attributes& attributes() const { return node_.attributes; }
  template <typename T>
  const T& attribute(std::string_view name) const {
    return node_.attributes.Get<T>(name);
  }

  // The values of an input that the shape rule needs. If they are not known yet this fails: return
  // that error, and the node is prepared again in each step, once they are. Do not keep the tensor.
  absl::StatusOr<const Tensor*> RequireValue(int index);

  // States an output's type. A kernel may always allocate an output that was stated, even one that
  // the node leaves out; that one is dropped afterwards.
  void SetOutput(int index, DType dtype, Shape shape);
  // The same for an output whose size depends on values: `bound` is the most that it can be, and
  // the kernel calls ShrinkOutput.
  void SetBoundedOutput(int index, DType dtype, Shape bound);
  // Gives an output its value now, as Shape does.
  void SetConstantOutput(int index, Tensor value);

  // For ops that declare kRelabels or kSlices: the output is the bytes of `input` from `offset` on.
  // The runtime makes the view, or copies; the kernel does nothing for this output, and may be
  // null.
  void SetView(int output, int input, size_t offset = 0);
  // For ops that declare kJoins: output 0 holds each input i at the byte `offsets[i]`, in rising
  // order, and zeros elsewhere. The runtime does the work, and the kernel is null.
  void SetJoin(std::vector<size_t> offsets);

  // Withdraws a declared forward, for shapes at which it is not safe.
  void ForbidForward(int input, int output);
  void SetScratchBytes(size_t bytes);

 private:
  friend struct internal::PreparedNode;
  PrepareContext(const Node& node, std::span<const TensorType* const> inputs,
                 std::span<const Tensor* const> values, const internal::Context& context,
                 internal::PreparedNode& result)
      : node_(node), inputs_(inputs), values_(values), context_(context), result_(result) {}

  const Node& node_;
  std::span<const TensorType* const> inputs_;
  std::span<const Tensor* const> values_;
  const internal::Context& context_;
  internal::PreparedNode& result_;
};

inline constexpr int kUnbounded = std::numeric_limits<int>::max();
inline constexpr int kAnyInput = -1;

// How many inputs or outputs a node may have. The first `min` inputs cannot be left out, nor can
// any if `max` is kUnbounded.
struct Arity {
  int min = 1;
  int max = min;
};

// The kernel gives the same result when `output` is written over `input`. The runtime does so only
// if type, size and layout agree and nothing else can see the input's bytes.
struct Forward {
  int input = 0;  // Or kAnyInput.
  int output = 0;
};

// Whether outputs can be other names for the inputs' bytes.
enum class Views : uint8_t {
  kNone,
  kRelabels,  // All of an input, as in Reshape.
  kSlices,    // Part of an input, as in Split.
  kJoins,     // The inputs side by side, as in Concat.
};

// What an op's `cut` sees of a node whose outputs are to be made piece by piece, each piece being a
// share of `axis`: their first axis that is longer than 1. Valid during the call only.
struct CutContext {
  static constexpr int kWhole = -1;

  bool has_input(size_t index) const {
    return index < node.inputs.size() && node.inputs[index] != kNoValue;
  }
  const Shape& input(size_t index) const { return graph.values[node.inputs[index]].type->shape; }
  const Shape& output() const { return graph.values[node.outputs[0]].type->shape; }

  // Says that a piece needs only the same share of this input, along `input_axis`. Every piece gets
  // the other inputs whole. Always true, so that a rule can end in it.
  bool CutInput(size_t index, int input_axis) {
    if (has_input(index)) input_axes[index] = input_axis;
    return true;
  }

  const Graph& graph;
  const Node& node;
  int axis;
  std::vector<int> input_axes;
  // Set it to the output's rows if each piece goes over all of some weights, which pays only for
  // enough rows.
  int64_t weighted_rows = 0;
};

struct OpDef {
  std::string name;
  Arity inputs;
  Arity outputs;
  // Every attribute with its default, which also gives its type. Any other is refused at load.
  Attributes attributes;
  std::vector<std::string> required_attributes;
  // In order of preference. With `views`, all that the runtime knows of the op's aliasing.
  std::vector<Forward> forwards;
  Views views = Views::kNone;
  // Such nodes are never folded or repeated, and keep their order.
  bool has_side_effects = false;
  // Checks the inputs, states the outputs and returns the kernel for these shapes. It runs several
  // times for a node, so it should be cheap. The runtime adds the node's name to errors.
  std::function<absl::StatusOr<Kernel>(PrepareContext&)> prepare;

  // Each element of its one output follows from the elements at the same place in the inputs, which
  // broadcast. Such an op can be cut and coalesced, and is given blocked images, whose padding may
  // hold any value.
  bool coefficient_wise = false;
  // Its one input may be a blocked image, and its output is then blocked too.
  bool takes_blocked = false;
  // For any other op that can run piece by piece: names the inputs that are cut, and returns
  // whether each piece of the outputs then follows from the pieces of those. Null if it never does.
  std::function<bool(CutContext&)> cut;
  // Each run gives new values, so such nodes are never folded, merged or cut.
  bool is_random = false;

  // The rest are not public.
  bool (*band)(internal::BandContext&) = nullptr;
  // As `cut`, but each piece adds to the output of the one before, which it gets as input 3.
  bool (*accumulating_cut)(CutContext&) = nullptr;
  // It runs its first body if input 0 is true, and otherwise its second, on the other inputs.
  bool chooses_body = false;
  // The kernel admits these to the window of weights itself, a part at a time.
  std::vector<int> parted_inputs;
  // Output 0 is input 0 with some elements changed, of which the kernel tells the state first.
  bool updates_in_place = false;
  // Its outputs depend on the step's state, so it is never folded. It may be pruned and repeated.
  bool reads_state = false;
};

// Adds an op for the life of the process; false if the name is taken. All three are thread-safe.
bool RegisterOp(OpDef op);
const OpDef* FindOp(std::string_view name);  // Null if there is none.
std::vector<const OpDef*> RegisteredOps();   // In order of name.

}  // namespace aliquot
