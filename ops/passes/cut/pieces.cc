#include "ops/passes/cut/pieces.h"

#include <algorithm>
#include <array>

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

struct CompiledRun {
  std::shared_ptr<const internal::Program> program;
  int64_t count;
  std::vector<Passage> inputs, outputs;
  std::vector<TensorType> kept;  // What each piece leaves for the next.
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
    int turn = 0;
    for (const CompiledRun& run : runs) {
      for (int64_t n = 0; n < run.count; ++n, turn ^= 1) {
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
        for (size_t i = 0; i < run.kept.size(); ++i)
          buffers.push_back(Step::ScratchTensor(context, kept_offsets[i][turn], run.kept[i]));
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
        std::move(made.begin() + std::ssize(run.outputs), made.end(),
                  fed.begin() + static_cast<ptrdiff_t>(ports));
      }
    }
    context.RecordCopy(copied, Reason::kNotContiguous);
    return absl::OkStatus();
  }

  std::vector<CompiledRun> runs;
  std::vector<std::array<size_t, 2>> kept_offsets;  // A piece reads one, and writes the other.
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
      run.kept.push_back(*body.values[body.outputs[node.num_outputs() + i]].type);
      most_kept[i] = std::max(most_kept[i], run.kept[i].bytes());
    }
    scratch = std::max(scratch, end);
  }
  for (const size_t bytes : most_kept)
    kernel.kept_offsets.push_back({reserve(scratch, bytes), reserve(scratch, bytes)});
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
