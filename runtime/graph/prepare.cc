#include "runtime/graph/prepare.h"

#include <algorithm>
#include <stdexcept>

namespace aliquot {
namespace {

internal::PreparedOutput& OutputAt(internal::PreparedNode& prepared, int index) {
  if (index < 0 || index >= prepared.op->outputs.max) {
    throw std::out_of_range(Text("the op declares no output ", index));
  }
  if (index >= std::ssize(prepared.outputs)) prepared.outputs.resize(index + 1);
  return prepared.outputs[index];
}

}  // namespace

int PrepareContext::threads() const { return context_.options->threads; }

absl::StatusOr<const Tensor*> PrepareContext::RequireValue(int index) {
  if (index < 0 || !has_input(index)) return Invalid("input ", index, " is missing");
  if (values_[index] != nullptr) return values_[index];
  result_.deferred = true;
  result_.awaited = index;
  return absl::UnavailableError("the value is not known yet");
}

void PrepareContext::SetOutput(int index, DType dtype, Shape shape) {
  OutputAt(result_, index).type = TensorType{dtype, std::move(shape), node_.layout};
}

void PrepareContext::SetBoundedOutput(int index, DType dtype, Shape bound) {
  SetOutput(index, dtype, std::move(bound));
  OutputAt(result_, index).bounded = true;
}

void PrepareContext::SetConstantOutput(int index, Tensor value) {
  SetOutput(index, value.dtype(), value.shape());
  OutputAt(result_, index).constant = std::move(value);
}

void PrepareContext::SetView(int output, int input, size_t offset) {
  if (input < 0 || !has_input(input)) throw std::out_of_range(Text("there is no input ", input));
  OutputAt(result_, output).view_of = input;
  OutputAt(result_, output).view_offset = offset;
}

void PrepareContext::SetJoin(std::vector<size_t> offsets) {
  result_.join_offsets = std::move(offsets);
}

void PrepareContext::ForbidForward(int input, int output) {
  result_.forbidden.push_back({input, output});
}

void PrepareContext::SetScratchBytes(size_t bytes) { result_.scratch_bytes = bytes; }

namespace internal {
namespace {

// Whether `part` can be the bytes of `whole` from `offset` on.
bool Fits(const TensorType& part, size_t offset, const TensorType& whole) {
  return part.bytes() == 0 || (part.dtype == whole.dtype && offset % SizeOf(part.dtype) == 0 &&
                               offset <= whole.bytes() && part.bytes() <= whole.bytes() - offset);
}

absl::Status CheckJoin(const PreparedNode& prepared, std::span<const TensorType* const> parts) {
  const std::vector<size_t>& offsets = *prepared.join_offsets;
  if (prepared.op->views != Views::kJoins || offsets.size() != parts.size() ||
      prepared.outputs.size() != 1 || !prepared.outputs[0].type) {
    return absl::InternalError("the join does not match the op's declaration");
  }
  size_t end = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i] != nullptr && parts[i]->bytes() == 0) continue;
    if (parts[i] == nullptr || offsets[i] < end ||
        !Fits(*parts[i], offsets[i], *prepared.outputs[0].type)) {
      return absl::InternalError(Text("input ", i, " does not fit its place in the join"));
    }
    end = offsets[i] + parts[i]->bytes();
  }
  return absl::OkStatus();
}

absl::Status Check(const PreparedNode& prepared, const Node& node,
                   std::span<const TensorType* const> inputs) {
  for (size_t i = 0; i < prepared.outputs.size(); ++i) {
    const PreparedOutput& output = prepared.outputs[i];
    if (!output.type) {
      if (i >= node.outputs.size() || node.outputs[i] == kNoValue) continue;
      return Unsupported("output ", i, " is not supported");
    }
    ALIQUOT_RETURN_IF_ERROR(ByteSize(output.type->dtype, output.type->shape).status());
    if (output.view_of < 0) continue;
    if (prepared.op->views == Views::kNone) {
      return absl::InternalError(Text("output ", i, " is a view, but the op declares none"));
    }
    if (!Fits(*output.type, output.view_offset, *inputs[output.view_of])) {
      return absl::InternalError(Text("output ", i, " is a view that leaves its input"));
    }
  }
  if (prepared.scratch_bytes > kMaxTensorBytes) {
    return Invalid("the size of its scratch overflows the limit of ", kMaxTensorBytes, " bytes");
  }
  return prepared.join_offsets ? CheckJoin(prepared, inputs) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<PreparedNode> PreparedNode::Make(const Node& node,
                                                std::span<const TensorType* const> types,
                                                std::span<const Tensor* const> values,
                                                const Context& context) {
  PreparedNode prepared{.op = FindOp(node.op)};
  prepared.outputs.resize(node.outputs.size());
  PrepareContext view(node, types, values, context, prepared);
  absl::StatusOr<Kernel> kernel = Catching([&] { return prepared.op->prepare(view); });
  if (!kernel.ok() && prepared.deferred) {
    return PreparedNode{.op = prepared.op, .deferred = true, .awaited = prepared.awaited};
  }
  if (!kernel.ok()) return AtNode(kernel.status(), node);
  prepared.deferred = false;
  prepared.awaited = -1;
  prepared.kernel = *std::move(kernel);
  ALIQUOT_RETURN_IF_ERROR(AtNode(Check(prepared, node, types), node));
  return prepared;
}

absl::StatusOr<PreparedNode> PreparedNode::Make(const Graph& graph, const Node& node,
                                                const Context& context) {
  absl::InlinedVector<const TensorType*, 8> types(node.inputs.size());
  absl::InlinedVector<const Tensor*, 8> values(node.inputs.size());
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i] == kNoValue) continue;
    const Value& value = graph.values[node.inputs[i]];
    if (!value.type) return PreparedNode{.op = FindOp(node.op), .deferred = true};
    types[i] = &*value.type;
    if (value.constant) values[i] = &value.constant;
  }
  return Make(node, types, values, context);
}

std::vector<int> PreparedNode::ForwardCandidates(const Node& node, int output) const {
  std::vector<int> candidates;
  const auto add = [&](int input) {
    const auto names_it = [&](Forward pair) {
      return pair.input == input && pair.output == output;
    };
    if (input >= 0 && input < std::ssize(node.inputs) && node.inputs[input] != kNoValue &&
        std::ranges::none_of(forbidden, names_it)) {
      candidates.push_back(input);
    }
  };
  for (const Forward& forward : op->forwards) {
    if (forward.output != output) continue;
    if (forward.input != kAnyInput) {
      add(forward.input);
    } else {
      for (int input = 0; input < std::ssize(node.inputs); ++input) add(input);
    }
  }
  return candidates;
}

Reason WhyTypesCannotForward(const TensorType& input, const TensorType& output) {
  if (input.dtype != output.dtype) return Reason::kTypeDiffers;
  if (input.bytes() != output.bytes()) return Reason::kSizeDiffers;
  if (input.layout != output.layout) return Reason::kLayoutDiffers;
  return input.bytes() == 0 ? Reason::kEmpty : Reason::kNone;
}

absl::Status AtNode(const absl::Status& status, const Node& node) {
  return Annotate(status, "node '", node.name, "' (", node.origin.empty() ? node.op : node.origin,
                  ")");
}

}  // namespace internal
}  // namespace aliquot
