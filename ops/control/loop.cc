// Loop and Scan. A node's inputs are its body's, one for one:
//
//   Loop  trips, condition, carried..., captured...   ->  condition, carried..., stacked...
//   Scan  carried..., scanned..., captured...         ->  carried..., stacked...
//
// If the carried values keep their types, and the number of rows to stack is known, the loop is in
// the plan. Otherwise each iteration is planned as it comes, and its tensors are from the heap.
#include <algorithm>

#include "ops/control/nested.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops::control {
namespace {

using internal::PreparedNode;
using internal::Step;

constexpr int kMaxForwarded = 4;  // The first carried values may be written over the node's inputs.

struct Signature {
  bool is_loop() const { return first_carried > 0; }
  int first_scanned() const { return first_carried + carried; }
  int first_result() const { return is_loop() ? 1 : 0; }  // Among the body's outputs.

  std::shared_ptr<const Graph> body;
  int first_carried = 0, carried = 0, scanned = 0, stacked = 0;
  Ints scanned_backwards, stacked_backwards;
  std::vector<FeedForm> inputs;  // Of the first iteration.
};

absl::StatusOr<Ints> Directions(const PrepareContext& node, const char* name, int count) {
  const Ints& given = node.attribute<Ints>(name);
  if (given.empty()) return Ints(count);
  if (std::ssize(given) != count)
    return Invalid("'", name, "' has ", given.size(), " values, not ", count);
  return given;
}

absl::StatusOr<Signature> ReadSignature(const PrepareContext& node, bool is_loop) {
  Signature at{.body = PreparedNode::NodeOf(node).bodies[0],
               .first_carried = is_loop ? 2 : 0,
               .inputs = BodyInputs(node, 0)};
  const int64_t own = node.num_inputs() - node.attribute<int64_t>("captured") - at.first_carried;
  const int64_t scanned = node.attribute<int64_t>("num_scan_inputs");
  if (scanned < (is_loop ? 0 : 1) || scanned > own)
    return Invalid("it cannot scan ", scanned, " of ", own, " inputs");
  at.scanned = static_cast<int>(scanned);
  at.carried = static_cast<int>(own - scanned);
  at.stacked = static_cast<int>(at.body->outputs.size()) - at.first_result() - at.carried;
  if (at.stacked < 0 || node.num_outputs() > at.carried + at.stacked) {
    return Invalid("its body has too few outputs: ", at.body->outputs.size());
  }
  ALIQUOT_ASSIGN_OR_RETURN(at.scanned_backwards,
                           Directions(node, "scan_input_directions", at.scanned));
  ALIQUOT_ASSIGN_OR_RETURN(at.stacked_backwards,
                           Directions(node, "scan_output_directions", at.stacked));
  for (int i = at.first_scanned(); i < at.first_scanned() + at.scanned; ++i) {
    Shape& shape = at.inputs[i].type->shape;
    if (shape.empty() || shape[0] != node.input(at.first_scanned()).shape[0]) {
      return Invalid("input ", i, " has the shape ", shape,
                     ", which cannot be scanned with the others");
    }
    shape.erase(shape.begin());
  }
  if (!is_loop) return at;
  ALIQUOT_RETURN_IF_ERROR(CheckOneElement(node.input(0), DType::kInt64, "the trip count"));
  ALIQUOT_RETURN_IF_ERROR(CheckOneElement(node.input(1), DType::kBool, "the condition"));
  for (const int i : {0, 1}) {
    const std::optional<Shape>& declared = at.body->inputs[i].shape;
    at.inputs[i].type->shape = declared && declared->rank() == 1 ? Shape{1} : Shape();
  }
  // The body runs only while it holds, so a condition that is only passed on folds to true.
  ALIQUOT_ASSIGN_OR_RETURN(at.inputs[1].contents,
                           Tensor::FromValues<bool>(at.inputs[1].type->shape, {true}));
  return at;
}

// The tensors that one iteration after another is fed.
class Iterations {
 public:
  Iterations(const Signature& at, KernelContext& context) : at_(at), context_(context) {
    for (int i = 0; i < context.num_inputs(); ++i) tensors_.push_back(context.input(i));
    for (const Tensor& tensor : tensors_) feeds_.push_back(&tensor);
    trips_ = at.is_loop() ? *context.input(0).data<int64_t>()
                          : context.input(at.first_scanned()).shape()[0];
    if (!at.is_loop()) return;
    goes_on_ = *context.input(1).data<bool>();
    tensors_[0] = *Tensor::Borrow(DType::kInt64, at.inputs[0].type->shape, &index_);
  }

  bool Next() {
    if (!goes_on_ || ++index_ >= trips_) return false;
    for (int i = 0; i < at_.scanned; ++i) {
      const int input = at_.first_scanned() + i;
      tensors_[input] =
          Row(context_.input(input), at_.inputs[input].type->shape, at_.scanned_backwards[i]);
    }
    return true;
  }

  // Takes the condition and the carried values from the body's outputs.
  absl::Status Carry(const std::vector<Tensor>& outputs) {
    std::copy_n(outputs.begin() + at_.first_result(), at_.carried,
                tensors_.begin() + at_.first_carried);
    if (!at_.is_loop()) return absl::OkStatus();
    ALIQUOT_RETURN_IF_ERROR(CheckOneElement({outputs[0].dtype(), outputs[0].shape()}, DType::kBool,
                                            "the body's condition"));
    goes_on_ = *outputs[0].data<bool>();
    return absl::OkStatus();
  }

  // This iteration's row of a tensor that has one for each.
  Tensor Row(const Tensor& whole, const Shape& shape, bool backwards) const {
    return *whole.View((backwards ? trips_ - 1 - index_ : index_) * shape.elements(), shape);
  }
  const Tensor& carried(int index) const { return tensors_[at_.first_carried + index]; }
  std::span<const Tensor* const> feeds() const { return feeds_; }

 private:
  const Signature& at_;
  const KernelContext& context_;
  std::vector<Tensor> tensors_;
  std::vector<const Tensor*> feeds_;
  int64_t trips_ = 0;
  int64_t index_ = -1;
  bool goes_on_ = true;
};

// A carried value lives in the node's output. If the body cannot overwrite it there, it takes turns
// with a spare in the scratch. Stacked rows are born in their places.
struct PlannedLoop {
  absl::Status operator()(KernelContext& context) const {
    for (int i = 0; i < at.carried + at.stacked; ++i) {
      ALIQUOT_RETURN_IF_ERROR(context.ForwardInputOrAllocateOutput(i).status());
    }
    Iterations loop(at, context);
    while (loop.Next()) {
      std::vector<Tensor> buffers(at.first_result());
      for (int i = 0; i < at.carried; ++i) {
        const Tensor& output = context.output(i);
        const bool is_taken = spares[i] && loop.carried(i).raw() == output.raw();
        buffers.push_back(is_taken ? Step::ScratchTensor(context, *spares[i], results[i]) : output);
      }
      for (int i = at.carried; i < at.carried + at.stacked; ++i) {
        buffers.push_back(
            loop.Row(context.output(i), results[i].shape, at.stacked_backwards[i - at.carried]));
      }
      ALIQUOT_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                               Step::RunNested(context, *program, loop.feeds(), std::move(buffers),
                                               /*in_scratch=*/true));
      ALIQUOT_RETURN_IF_ERROR(loop.Carry(outputs));
    }
    for (int i = 0; i < at.carried; ++i) {
      const Tensor& last = loop.carried(i);
      if (last.raw() != context.output(i).raw())
        std::copy_n(last.raw(), last.bytes(), context.output(i).raw());
    }
    return absl::OkStatus();
  }

  Signature at;
  std::shared_ptr<const Program> program;
  std::vector<TensorType> results;  // Of the body, without its condition.
  std::vector<std::optional<size_t>> spares;
};

// A body may not overwrite a feed, so a carried value enters through this copy, which the next node
// may overwrite. Where that chain ends in the same value's output, all of it lies in that output's
// buffer. The feed can then be that very buffer, and nothing is left to copy.
absl::StatusOr<Kernel> PrepareCarried(PrepareContext& node) {
  node.SetOutput(0, node.input(0).dtype, node.input(0).shape);
  return [](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const Tensor& x = context.input(0);
    if (x.raw() != y->raw()) std::copy_n(x.raw(), x.bytes(), y->raw());
    return absl::OkStatus();
  };
}

// With _Carried in front of each carried value that has a '1'.
absl::StatusOr<std::shared_ptr<const Program>> WithCopies(const PrepareContext& node,
                                                          const Signature& at,
                                                          const std::string& copied) {
  const auto edit = [&](Graph& graph) {
    for (int i = 0; i < at.carried; ++i) {
      if (copied[i] != '1') continue;
      ValueId& input = graph.inputs[at.first_carried + i].value;
      const std::string name = graph.values[input].name;
      const ValueId copy = std::exchange(input, graph.AddValue(name + "#carried"));
      graph.nodes.push_back({.op = "_Carried", .inputs = {input}, .outputs = {copy}, .name = name});
    }
  };
  return PlanBody(node, {.graph = at.body, .inputs = at.inputs, .variant = copied, .edit = edit});
}

// A '1' for each carried value whose feed may be its output's buffer.
std::string InPlace(const Signature& at, const Program& program) {
  std::string in_place(at.carried, '0');
  for (const internal::Instruction& instruction : program.instructions) {
    if (instruction.node->op != "_Carried" || instruction.outputs[0].home.region < 0) continue;
    const internal::Region& region = program.regions[instruction.outputs[0].home.region];
    const int index = region.output - at.first_result();
    if (!region.scope && index >= 0 && index < at.carried &&
        program.graph.inputs[at.first_carried + index].value == instruction.inputs[0].value) {
      in_place[index] = '1';
    }
  }
  return in_place;
}

absl::StatusOr<Kernel> PlanLoop(PrepareContext& node, Signature at, std::vector<TensorType> results,
                                int64_t trips) {
  ALIQUOT_ASSIGN_OR_RETURN(auto program, WithCopies(node, at, std::string(at.carried, '1')));
  ALIQUOT_ASSIGN_OR_RETURN(program, WithCopies(node, at, InPlace(at, *program)));
  const std::string in_place = InPlace(at, *program);
  std::vector<std::optional<size_t>> spares(at.carried);
  size_t scratch = program->arena_bytes;
  for (int i = 0; i < at.carried + at.stacked; ++i) {
    Shape shape = results[i].shape;
    if (i >= at.carried) shape.insert(shape.begin(), trips);
    node.SetOutput(i, results[i].dtype, std::move(shape));
    if (i >= at.carried) {
      node.ForbidForward(at.first_carried + i, i);
    } else if (in_place[i] != '1') {
      spares[i] = RoundUp(scratch, kAlignment);
      scratch = *spares[i] + results[i].bytes();
    }
  }
  node.SetScratchBytes(scratch);
  PreparedNode::Of(node).bodies = {program};
  return PlannedLoop{std::move(at), std::move(program), std::move(results), std::move(spares)};
}

// `row` is the type of a row if there are none.
absl::StatusOr<Tensor> Stack(KernelContext& context, const std::vector<Tensor>& rows,
                             TensorType row) {
  if (!rows.empty()) row = {rows[0].dtype(), rows[0].shape()};
  Shape shape = row.shape;
  shape.insert(shape.begin(), std::ssize(rows));
  ALIQUOT_ASSIGN_OR_RETURN(Tensor whole, Step::AllocateUnplanned(context, row.dtype, shape));
  std::byte* end = whole.raw();
  for (const Tensor& each : rows) {
    if (each.dtype() != row.dtype || each.shape() != row.shape) {
      return Invalid("an output of its body is ", row, " at first, and then ", each.dtype(),
                     each.shape());
    }
    end = std::copy_n(each.raw(), each.bytes(), end);
  }
  context.RecordCopy(whole.bytes(), Reason::kShapeUnknown);
  return whole;
}

// `first_rows` has the type of each stacked row in the first iteration.
absl::Status RunOpenLoop(const Signature& at, const std::vector<TensorType>& first_rows,
                         KernelContext& context) {
  const internal::Context& step = Step::ContextOf(context);
  Iterations loop(at, context);
  std::vector<FeedForm> inputs = at.inputs;
  std::vector<std::vector<Tensor>> rows(at.stacked);
  const int first_stacked = at.first_result() + at.carried;
  while (loop.Next()) {
    for (int i = 0; i < at.carried; ++i) {
      inputs[at.first_carried + i].type =
          TensorType{loop.carried(i).dtype(), loop.carried(i).shape()};
    }
    ALIQUOT_ASSIGN_OR_RETURN(
        const auto program,
        step.planner->PlanBody({at.body, inputs, Step::RoomFor(context)}, step));
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                             RunUnplanned(context, *program, loop.feeds()));
    ALIQUOT_RETURN_IF_ERROR(loop.Carry(outputs));
    for (int i = 0; i < at.stacked; ++i) rows[i].push_back(outputs[first_stacked + i]);
  }
  for (int i = 0; i < at.carried; ++i) {
    const bool is_input = loop.carried(i).raw() == context.input(at.first_carried + i).raw();
    ALIQUOT_ASSIGN_OR_RETURN(context.output(i),
                             is_input ? CopyUnplanned(context, loop.carried(i)) : loop.carried(i));
  }
  for (int i = 0; i < at.stacked; ++i) {
    if (at.stacked_backwards[i] != 0) std::ranges::reverse(rows[i]);
    ALIQUOT_ASSIGN_OR_RETURN(context.output(at.carried + i),
                             Stack(context, rows[i], first_rows[i]));
  }
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareLoop(PrepareContext& node, bool is_loop) {
  ALIQUOT_ASSIGN_OR_RETURN(Signature at, ReadSignature(node, is_loop));
  // A captured value may be a step's, which the kernel must not keep.
  for (FeedForm& input : at.inputs) {
    ALIQUOT_ASSIGN_OR_RETURN(input.contents, input.contents.Clone());
  }
  const auto first = PlanBody(node, {at.body, at.inputs});
  ALIQUOT_RETURN_IF_ERROR(Annotate(first.status(), "body"));
  std::optional<std::vector<TensorType>> results = OutputTypes(**first);
  if (results) results->erase(results->begin(), results->begin() + at.first_result());
  bool can_plan = results.has_value();
  for (int i = 0; can_plan && i < at.carried; ++i)
    can_plan = (*results)[i] == node.input(at.first_carried + i);

  int64_t trips = is_loop ? 0 : node.input(at.first_scanned()).shape[0];
  if (can_plan && is_loop && at.stacked > 0) {
    const Graph& body = (*first)->graph;
    const std::span<const bool> goes_on = body.values[body.outputs[0]].constant.values<bool>();
    can_plan = goes_on.size() == 1 && goes_on[0];
    if (can_plan) {
      ALIQUOT_ASSIGN_OR_RETURN(const Tensor* limit, node.RequireValue(0));
      ALIQUOT_ASSIGN_OR_RETURN(const Tensor* starts, node.RequireValue(1));
      trips = *starts->data<bool>() ? std::max<int64_t>(*limit->data<int64_t>(), 0) : 0;
    }
  }
  if (can_plan) return PlanLoop(node, std::move(at), *std::move(results), trips);
  SetOpenOutputs(node, at.carried + at.stacked);
  for (int i = 0; i < kMaxForwarded; ++i) node.ForbidForward(at.first_carried + i, i);
  std::vector<TensorType> rows;
  const Graph& body = (*first)->graph;
  for (const ValueId row : std::span(body.outputs).last(at.stacked)) {
    rows.push_back(body.values[row].type.value_or(TensorType()));
  }
  return [at = std::move(at), rows = std::move(rows)](KernelContext& context) {
    return RunOpenLoop(at, rows, context);
  };
}

// For a Scan along another axis than the first.
absl::StatusOr<Kernel> PrepareMoveAxis(PrepareContext& node) {
  const TensorType& x = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(const int from,
                           NormalizeAxis(node.attribute<int64_t>("from"), x.shape.rank()));
  ALIQUOT_ASSIGN_OR_RETURN(const int to,
                           NormalizeAxis(node.attribute<int64_t>("to"), x.shape.rank()));
  const auto moved = [&](Shape list) {
    const int64_t item = list[from];
    list.erase(list.begin() + from);
    list.insert(list.begin() + to, item);
    return list;
  };
  node.SetOutput(0, x.dtype, moved(x.shape));
  return [copy = StridedCopy(x.dtype, moved(x.shape), moved(DenseStrides(x.shape)))](
             KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    copy(context.input(0).raw(), y->raw());
    return absl::OkStatus();
  };
}

std::vector<Forward> CarriedForwards(int first_carried) {
  std::vector<Forward> forwards(kMaxForwarded);
  for (int i = 0; i < kMaxForwarded; ++i) forwards[i] = {first_carried + i, i};
  return forwards;
}

}  // namespace

void RegisterLoops() {
  RegisterOp({.name = "Loop",
              .inputs = {2, kUnbounded},
              .outputs = {1, kUnbounded},
              .attributes = {{"captured", 0}},
              .forwards = CarriedForwards(2),
              .prepare = [](PrepareContext& node) { return PrepareLoop(node, /*is_loop=*/true); }});
  RegisterOp(
      {.name = "Scan",
       .inputs = {1, kUnbounded},
       .outputs = {1, kUnbounded},
       .attributes = {{"captured", 0},
                      {"num_scan_inputs", 0},
                      {"scan_input_directions", Ints()},
                      {"scan_output_directions", Ints()}},
       .required_attributes = {"num_scan_inputs"},
       .forwards = CarriedForwards(0),
       .prepare = [](PrepareContext& node) { return PrepareLoop(node, /*is_loop=*/false); }});
  RegisterOp({.name = "_Carried", .prepare = PrepareCarried});
  RegisterOp(
      {.name = "_MoveAxis", .attributes = {{"from", 0}, {"to", 0}}, .prepare = PrepareMoveAxis});
}

}  // namespace aliquot::ops::control
