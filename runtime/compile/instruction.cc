#include "runtime/compile/instruction.h"

namespace aliquot::internal {

Instruction MakeInstruction(const Graph& graph, const Node& node, PreparedNode prepared) {
  static const auto* const kLeftOut = new Tensor;
  Instruction instruction{.node = &node,
                          .op = prepared.op,
                          .deferred = prepared.deferred,
                          .join_offsets = std::move(prepared.join_offsets),
                          .scratch_bytes = prepared.scratch_bytes,
                          .bodies = std::move(prepared.bodies)};
  instruction.inputs.reserve(node.inputs.size());
  for (const ValueId value : node.inputs) {
    Operand& operand = instruction.inputs.emplace_back(Operand{.value = value});
    if (value == kNoValue) {
      operand.constant = kLeftOut;
    } else if (graph.values[value].constant) {
      operand.constant = &graph.values[value].constant;
    }
  }

  instruction.outputs.resize(std::max(node.outputs.size(), prepared.outputs.size()));
  bool has_work = prepared.op->has_side_effects;
  for (size_t i = 0; i < instruction.outputs.size(); ++i) {
    Result& result = instruction.outputs[i];
    if (i < node.outputs.size()) result.value = node.outputs[i];
    if (prepared.deferred || !prepared.outputs[i].type) continue;
    PreparedOutput& output = prepared.outputs[i];
    result.type = std::move(output.type);
    result.bounded = output.bounded;
    result.constant = std::move(output.constant);
    result.view_of = output.view_of;
    result.view_offset = output.view_offset;
    if (result.constant || result.view_of >= 0 || instruction.join_offsets) continue;
    has_work |= result.type->bytes() > 0;
    for (const int input : prepared.ForwardCandidates(node, static_cast<int>(i))) {
      result.refusals.push_back({input, Reason::kNotPlanned});
    }
  }
  if (has_work) {
    instruction.kernel = std::move(prepared.kernel);
  } else {
    instruction.scratch_bytes = 0;
  }
  return instruction;
}

}  // namespace aliquot::internal
