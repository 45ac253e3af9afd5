#include "ops/passes/cut/pieces.h"

#include <algorithm>

#include "ops/passes/cut/apply.h"
#include "ops/prepare/support.h"
#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops::cut {
namespace {

using internal::Step;

// The pieces of one port in one run.
struct Passage {
  bool is_copied() const { return scratch_offset.has_value(); }

  // A view of the nth piece, or the scratch that it goes through.
  Tensor Piece(KernelContext& context, const Tensor& whole, int64_t n) const {
    if (axis == kWhole) return whole;
    if (is_copied()) return Step::ScratchTensor(context, *scratch_offset, type);
    return *whole.View(type.bytes() == 0 ? 0 : (start + n * step) * row_elements(), type.shape);
  }

  void Copy(std::byte* whole, std::byte* piece, int64_t whole_rows, int64_t n,
            bool to_piece) const {
    const int64_t row = row_elements() * static_cast<int64_t>(SizeOf(type.dtype));
    const int64_t plane = type.shape[axis] * row;
    ParallelFor(type.shape.elements(0, axis), plane / 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        std::byte* outer = whole + (i * whole_rows + start + n * step) * row;
        to_piece ? std::copy_n(outer, plane, piece + i * plane)
                 : std::copy_n(piece + i * plane, plane, outer);
      }
    });
  }

  int64_t row_elements() const { return type.shape.elements(axis + 1, type.shape.rank()); }

  TensorType type;
  int axis;
  int64_t start, step;
  std::optional<size_t> scratch_offset;
};

// What each piece leaves for the next. It is written over what the last piece left, or, if that is
// still to be read, in scratch first.
struct Kept {
  TensorType type;
  std::optional<size_t> scratch_offset;
};

// Whether a body has done with an input before it writes anything in the storage of an output.
bool CanWriteOver(const internal::Program& body, size_t input, int output) {
  const auto is_there = [&](const internal::Home& home) {
    return home.region >= 0 && body.regions[home.region].output == output;
  };
  bool has_written = false;
  for (const internal::Instruction& instruction : body.instructions) {
    has_written |= std::ranges::any_of(instruction.outputs, is_there, &internal::Result::home);
    if (std::ranges::count(instruction.node->inputs, body.graph.inputs[input].value) > 0 &&
        (has_written || instruction.outputs[0].view_of >= 0)) {
      return false;
    }
  }
  return true;
}

struct CompiledRun {
  std::shared_ptr<const internal::Program> program;
  int64_t count;
  std::vector<Passage> inputs, outputs;
  std::vector<Kept> kept;
};

struct PiecesKernel {
  absl::Status operator()(KernelContext& context) const {
    for (int i = 0; i < std::ssize(runs[0].outputs); ++i)
      ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(i).status());
    const size_t ports = context.num_inputs();
    std::vector<Tensor> fed(ports + kept_offsets.size());
    std::vector<const Tensor*> feeds(fed.size());
    for (size_t i = 0; i < fed.size(); ++i) feeds[i] = &fed[i];
    size_t copied = 0;
    for (const CompiledRun& run : runs) {
      for (int64_t n = 0; n < run.count; ++n) {
        for (int i = 0; i < context.num_inputs(); ++i) {
          const Passage& port = run.inputs[i];
          Tensor whole = context.input(i);
          fed[i] = port.Piece(context, whole, n);
          if (!port.is_copied()) continue;
          port.Copy(whole.raw(), fed[i].raw(), whole.shape()[port.axis], n, /*to_piece=*/true);
          copied += port.type.bytes();
        }
        std::vector<Tensor> buffers;
        buffers.reserve(run.outputs.size() + run.kept.size());
        for (int i = 0; i < std::ssize(run.outputs); ++i)
          buffers.push_back(run.outputs[i].Piece(context, context.output(i), n));
        for (size_t i = 0; i < run.kept.size(); ++i) {
          const auto& [type, offset] = run.kept[i];
          buffers.push_back(Step::ScratchTensor(context, offset.value_or(kept_offsets[i]), type));
        }
        ALIQUOT_ASSIGN_OR_RETURN(
            std::vector<Tensor> made,
            Step::RunNested(context, *run.program, feeds, std::move(buffers), /*in_scratch=*/true));
        for (int i = 0; i < std::ssize(run.outputs); ++i) {
          const Passage& port = run.outputs[i];
          if (!port.is_copied()) continue;
          Tensor& whole = context.output(i);
          port.Copy(whole.raw(), made[i].raw(), whole.shape()[port.axis], n, /*to_piece=*/false);
          copied += port.type.bytes();
        }
        for (size_t i = 0; i < run.kept.size(); ++i) {
          Tensor& next = fed[ports + i] =
              Step::ScratchTensor(context, kept_offsets[i], run.kept[i].type);
          if (!run.kept[i].scratch_offset) continue;
          std::copy_n(made[run.outputs.size() + i].raw(), next.bytes(), next.raw());
          copied += next.bytes();
        }
      }
    }
    context.RecordCopy(copied, Reason::kNotContiguous);
    return absl::OkStatus();
  }

  std::vector<CompiledRun> runs;
  std::vector<size_t> kept_offsets;
};

absl::StatusOr<Kernel> PreparePieces(PrepareContext& node) {
  internal::PreparedNode& prepared = internal::PreparedNode::Of(node);
  const auto& bodies = internal::PreparedNode::NodeOf(node).bodies;
  const internal::Context& context = internal::PreparedNode::ContextOf(node);
  const Ints& axes = node.attribute<Ints>("axes");
  const Shapes& shapes = node.attribute<Shapes>("shapes");
  if (bodies.empty()) return Invalid("it has no body");
  for (int i = 0; i < node.num_inputs(); ++i) {
    if (node.input(i).shape != shapes[i])
      return Invalid("input ", i, " was cut at the shape ", shapes[i]);
  }
  PiecesKernel kernel;
  size_t scratch = 0;
  const auto reserve = [](size_t& end, size_t bytes) {
    return std::exchange(end, RoundUp(end + bytes, kAlignment));
  };
  std::vector<size_t> most_kept(bodies[0]->outputs.size() - node.num_outputs());
  for (size_t index = 0; index < bodies.size(); ++index) {
    const Graph& body = *bodies[index];
    CompiledRun& run =
        kernel.runs.emplace_back(CompiledRun{.count = node.attribute<Ints>("counts")[index]});
    ALIQUOT_ASSIGN_OR_RETURN(run.program, context.planner->PlanBody({bodies[index]}, context));
    prepared.bodies.push_back(run.program);
    size_t end = RoundUp(run.program->arena_bytes, kAlignment);
    for (int port = 0; port < std::ssize(axes); ++port) {
      const bool is_input = port < node.num_inputs();
      const ValueId value =
          is_input ? body.inputs[port].value : body.outputs[port - node.num_inputs()];
      const size_t at = index * axes.size() + port;
      Passage passage{*body.values[value].type, static_cast<int>(axes[port]),
                      node.attribute<Ints>("starts")[at], node.attribute<Ints>("steps")[at]};
      if (passage.axis != kWhole && passage.type.bytes() > 0 &&
          passage.type.shape.elements(0, passage.axis) > 1) {
        passage.scratch_offset = reserve(end, passage.type.bytes());
      }
      (is_input ? run.inputs : run.outputs).push_back(std::move(passage));
    }
    for (size_t i = 0; i < most_kept.size(); ++i) {
      const int output = node.num_outputs() + static_cast<int>(i);
      Kept& kept = run.kept.emplace_back(Kept{*body.values[body.outputs[output]].type});
      if (!CanWriteOver(*run.program, node.num_inputs() + i, output))
        kept.scratch_offset = reserve(end, kept.type.bytes());
      most_kept[i] = std::max(most_kept[i], kept.type.bytes());
    }
    scratch = std::max(scratch, end);
  }
  for (const size_t bytes : most_kept) kernel.kept_offsets.push_back(reserve(scratch, bytes));
  node.SetScratchBytes(scratch);
  for (int i = 0; i < node.num_outputs(); ++i) {
    // Each in a layout of its own, which SetOutput cannot say.
    const TensorType& piece = kernel.runs[0].outputs[i].type;
    prepared.outputs[i].type = TensorType{piece.dtype, shapes[node.num_inputs() + i], piece.layout};
  }
  return kernel;
}

}  // namespace

void RegisterPieces() {
  RegisterOp({.name = "_Pieces",
              .inputs = {0, kUnbounded},
              .outputs = {1, kUnbounded},
              .attributes = {{"axes", Ints()},
                             {"shapes", Shapes()},
                             {"counts", Ints()},
                             {"starts", Ints()},
                             {"steps", Ints()}},
              .prepare = PreparePieces});
}

Node MakeLoop(const Graph& graph, const std::vector<LoopPort>& inputs,
              const std::vector<LoopPort>& outputs, const std::vector<PieceRun>& runs,
              std::string name, std::string description) {
  Node node{.op = "_Pieces", .name = std::move(name)};
  Ints axes, counts, starts, steps;
  Shapes shapes;
  for (const auto* ports : {&inputs, &outputs}) {
    for (const auto& [value, axis] : *ports) {
      (ports == &inputs ? node.inputs : node.outputs).push_back(value);
      axes.push_back(axis);
      shapes.push_back(graph.values[value].type->shape);
    }
  }
  for (const PieceRun& run : runs) {
    node.bodies.push_back(run.body);
    counts.push_back(run.count);
    starts.insert(starts.end(), run.starts.begin(), run.starts.end());
    steps.insert(steps.end(), run.steps.begin(), run.steps.end());
  }
  node.attributes = {{"axes", axes},     {"shapes", shapes},
                     {"counts", counts}, {"starts", starts},
                     {"steps", steps},   {kDescription, std::move(description)}};
  return node;
}

TensorType BodyBuilder::PieceType(ValueId value, int axis, int64_t size) const {
  TensorType type = *outer_.values[value].type;
  type.shape[axis] = size;
  return type;
}

ValueId BodyBuilder::AddInput(ValueId value, TensorType type) {
  const ValueId input = body_.AddInput(outer_.values[value].name, type.dtype, type.shape);
  body_.values[input].type = std::move(type);
  return input;
}

ValueId BodyBuilder::AddValue(ValueId value) {
  const Value& outer = outer_.values[value];
  const ValueId added = body_.AddValue(outer.name);
  if (outer.constant) body_.values[added] = outer;
  return added;
}

ValueId BodyBuilder::AddEmpty(TensorType type) {
  const ValueId empty = body_.AddConstant(*Tensor::Allocate(type.dtype, type.shape));
  body_.values[empty].type = std::move(type);
  return empty;
}

}  // namespace aliquot::ops::cut
