#include "aliquot/safety/kernel_check.h"

#include <algorithm>
#include <cstring>

#include "runtime/compile/compile.h"
#include "runtime/execute/step.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"
#include "runtime/model/plan_cache.h"
#include "safety/checkers.h"
#include "safety/watched_run.h"
#include "scoped/storage.h"

namespace aliquot {
namespace {

using internal::PreparedNode;
using internal::Program;

// Turns a feed into a tensor that may be overwritten, and keeps an output in the arena.
constexpr const char* kCopyOp = "_CopyForKernelCheck";

absl::StatusOr<Kernel> PrepareCopy(PrepareContext& node) {
  node.SetOutput(0, node.input(0).dtype, node.input(0).shape);
  return Kernel([](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * copy, context.AllocateOutput(0));
    std::memcpy(copy->raw(), context.input(0).raw(), copy->bytes());
    return absl::OkStatus();
  });
}

// How the inputs of a sample reach the node.
struct Arrangement {
  std::string name;
  std::vector<int> kept;  // Read again later, so that they cannot be overwritten.
  std::optional<std::pair<int, int>> twice;
};

// A graph of the node between copies of its inputs and outputs.
struct Bench {
  Graph graph;
  std::vector<const Tensor*> feeds;
  std::vector<ValueId> results;
};

// A tensor of another shape, with the elements of `source` over and over.
absl::StatusOr<Tensor> Repeated(const Tensor& source, const Shape& shape) {
  if (shape.elements() <= source.elements()) return source.View(0, shape);
  if (source.bytes() == 0) return Invalid("there are no elements to repeat");
  ALIQUOT_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(source.dtype(), shape));
  for (size_t done = 0; done < result.bytes(); done += source.bytes()) {
    std::memcpy(result.raw() + done, source.raw(), std::min(source.bytes(), result.bytes() - done));
  }
  return result;
}

// A sample, and which of its inputs the op must know when it is prepared.
class Trial {
 public:
  static absl::StatusOr<Trial> Make(KernelSample sample) {
    Trial trial(std::move(sample));
    Graph graph;
    std::vector<ValueId> inputs;
    inputs.reserve(trial.sample_.inputs.size());
    for (const Tensor& input : trial.sample_.inputs) {
      inputs.push_back(input ? graph.AddConstant(input) : kNoValue);
    }
    trial.AddNode(graph, inputs);
    ALIQUOT_RETURN_IF_ERROR(internal::CheckNodes(graph));
    const internal::OwnContext own({.threads = trial.sample_.threads});
    const auto prepare = [&] { return PreparedNode::Make(graph, graph.nodes[0], own.context); };
    ALIQUOT_RETURN_IF_ERROR(prepare().status());
    for (const ValueId value : inputs) {
      bool needed = false;
      if (value != kNoValue) {
        Tensor known = std::move(graph.values[value].constant);
        const absl::StatusOr<PreparedNode> without = prepare();
        needed = !without.ok() || without->deferred;
        if (needed) graph.values[value].constant = std::move(known);
      }
      trial.is_constant_.push_back(needed);
    }
    return trial;
  }

  const KernelSample& sample() const { return sample_; }
  bool IsVariable(int input) const { return sample_.inputs[input] && !is_constant_[input]; }

  // Fails if the unaliased run does.
  absl::Status Run(const std::vector<Arrangement>& arrangements, KernelReport& report) const {
    ALIQUOT_ASSIGN_OR_RETURN(const Bench plain, Build({}));
    const internal::OwnContext off(
        {.threads = sample_.threads, .alias = false, .forward = false, .plan = false});
    ALIQUOT_ASSIGN_OR_RETURN(const auto program, internal::Compile(plain.graph, off.context));
    const internal::WatchedRun expected = internal::Watch(*program, off.context, plain.feeds, {});
    ALIQUOT_RETURN_IF_ERROR(expected.status);
    for (const Arrangement& arrangement : arrangements) {
      for (const bool aligned : {true, false}) {
        ++report.arrangements;
        const absl::Status status = RunOne(arrangement, aligned, expected, report);
        if (status.ok()) continue;
        report.faults.push_back(
            Text(arrangement.name, aligned ? "" : ", unaligned", ": ", status.message()));
        break;
      }
    }
    return absl::OkStatus();
  }

  // With another size along an axis of the first input, and along the axes that match it.
  absl::StatusOr<Trial> Resized(int axis, int64_t size) const {
    Trial trial = *this;
    const Shape& first = sample_.inputs[0].shape();
    for (int i = 0; i < std::ssize(sample_.inputs); ++i) {
      if (!IsVariable(i)) continue;
      Shape shape = sample_.inputs[i].shape();
      const int aligned = axis + shape.rank() - first.rank();
      if (aligned < 0 || shape[aligned] != first[axis]) continue;
      shape[aligned] = size;
      ALIQUOT_ASSIGN_OR_RETURN(trial.sample_.inputs[i], Repeated(sample_.inputs[i], shape));
    }
    return trial;
  }

  // Only two runs: unaligned with every input free to be overwritten, and with no sharing.
  absl::StatusOr<CheckReport> RunBriefly() const {
    ALIQUOT_ASSIGN_OR_RETURN(const Bench bench, Build({}));
    const internal::OwnContext own({.threads = sample_.threads, .plan = false});
    ALIQUOT_ASSIGN_OR_RETURN(const auto program, internal::Compile(bench.graph, own.context));
    LayOut(*program, /*aligned=*/false);
    return internal::CheckProgram(*program, own.context, bench.feeds);
  }

 private:
  explicit Trial(KernelSample sample) : sample_(std::move(sample)) {}

  std::vector<ValueId> AddNode(Graph& graph, std::vector<ValueId> inputs) const {
    std::vector<ValueId> results = graph.AddNodeWithOutputs(
        sample_.outputs, sample_.op, std::move(inputs), sample_.attributes, sample_.op);
    for (size_t i = 0; i < results.size(); ++i) graph.values[results[i]].name = Text("output ", i);
    internal::AddDefaultAttributes(graph);
    return results;
  }

  absl::StatusOr<Bench> Build(const Arrangement& arrangement) const {
    Bench bench;
    Graph& graph = bench.graph;
    std::vector<ValueId> inputs;
    for (int i = 0; i < std::ssize(sample_.inputs); ++i) {
      const Tensor& input = sample_.inputs[i];
      const std::string name = Text("input ", i);
      if (!IsVariable(i)) {
        inputs.push_back(input ? graph.AddConstant(input, name) : kNoValue);
      } else if (arrangement.twice && arrangement.twice->second == i) {
        inputs.push_back(inputs[arrangement.twice->first]);
      } else {
        const ValueId feed = graph.AddInput("fed " + name, input.dtype(), input.shape());
        graph.values[feed].type = TensorType{input.dtype(), input.shape()};
        bench.feeds.push_back(&input);
        inputs.push_back(graph.AddNode(kCopyOp, {feed}, {}, name));
      }
    }
    bench.results = AddNode(graph, inputs);
    std::vector<ValueId> read_later = bench.results;
    for (const int input : arrangement.kept) read_later.push_back(inputs[input]);
    for (const ValueId value : read_later) {
      graph.outputs.push_back(graph.AddNode(kCopyOp, {value}, {}, "a later node"));
      graph.nodes.back().after = bench.results;
    }
    const internal::OwnContext own({.threads = sample_.threads});
    // No pass runs and nothing is folded, so that it is this kernel that is tested.
    for (const Node& node : graph.nodes) {
      ALIQUOT_ASSIGN_OR_RETURN(const PreparedNode prepared,
                               PreparedNode::Make(graph, node, own.context));
      for (size_t i = 0; i < node.outputs.size() && !prepared.deferred; ++i) {
        if (!prepared.outputs[i].bounded) {
          graph.values[node.outputs[i]].type = prepared.outputs[i].type;
        }
      }
    }
    return bench;
  }

  // Gives each region its own place in an arena: at a boundary, or one element past it.
  static void LayOut(Program& program, bool aligned) {
    std::vector<size_t> shifts(program.regions.size());
    for (const internal::Instruction& instruction : program.instructions) {
      for (const internal::Result& result : instruction.outputs) {
        if (result.home.allocated && !aligned)
          shifts[result.home.region] = SizeOf(result.type->dtype);
      }
    }
    for (size_t i = 0; i < shifts.size(); ++i) {
      internal::Region& region = program.regions[i];
      if (region.place == Place::kOutput) continue;
      region.place = Place::kArena;
      const size_t offset = RoundUp(program.arena_bytes, kAlignment) + shifts[i];
      region.arena_offset = static_cast<int64_t>(offset);
      program.arena_bytes = offset + region.bytes;
    }
  }

  absl::Status RunOne(const Arrangement& arrangement, bool aligned,
                      const internal::WatchedRun& expected, KernelReport& report) const {
    ALIQUOT_ASSIGN_OR_RETURN(const Bench bench, Build(arrangement));
    const internal::OwnContext own({.threads = sample_.threads, .plan = false});
    ALIQUOT_ASSIGN_OR_RETURN(const auto program, internal::Compile(bench.graph, own.context));
    LayOut(*program, aligned);
    ALIQUOT_ASSIGN_OR_RETURN(const CheckReport check,
                             internal::CheckProgram(*program, own.context, bench.feeds));
    if (!check.findings.empty()) return Invalid(check.findings[0]);

    const internal::WatchedRun run = internal::Watch(*program, own.context, bench.feeds, {});
    ALIQUOT_RETURN_IF_ERROR(run.status);
    const auto node = std::ranges::find_if(
        program->instructions, [](const auto& each) { return each.node->op != kCopyOp; });
    for (int output = 0; output < sample_.outputs; ++output) {
      if (run.output_digests[output] != expected.output_digests[output]) {
        return Invalid("output ", output, " differs from the unaliased result");
      }
      const int input = node->outputs[output].forward_from;
      if (input < 0) continue;
      if (!run.values[bench.results[output]].in_place) {
        return Invalid("the op declares that output ", output, " may take input ", input,
                       ", but the kernel does not ask for it");
      }
      const auto is_it = [&](Forward each) { return each.input == input && each.output == output; };
      if (std::ranges::none_of(report.forwards, is_it)) report.forwards.push_back({input, output});
    }
    return absl::OkStatus();
  }

  KernelSample sample_;
  std::vector<bool> is_constant_;
};

std::vector<Arrangement> ForwardArrangements(const Trial& trial) {
  std::vector<int> variables;
  for (int i = 0; i < std::ssize(trial.sample().inputs); ++i) {
    if (trial.IsVariable(i)) variables.push_back(i);
  }
  std::vector<Arrangement> arrangements = {{"with nothing in place", variables}};
  if (FindOp(trial.sample().op)->forwards.empty()) return arrangements;
  for (const int input : variables) {
    arrangements.push_back({Text("with input ", input, " free to be overwritten"), variables});
    std::erase(arrangements.back().kept, input);
  }
  if (variables.size() > 1) arrangements.push_back({"with every input free to be overwritten"});
  return arrangements;
}

void RunVariation(KernelSample sample, const Arrangement& arrangement, KernelReport& report) {
  const absl::StatusOr<Trial> trial = Trial::Make(std::move(sample));
  if (trial.ok()) trial->Run({arrangement}, report).IgnoreError();
}

// Tries each tail that a loop over vectors of 8 to 64 elements may get wrong, until one shows a
// fault. False if the op accepts no other size along this axis.
bool RunOddSizes(const Trial& trial, int axis, KernelReport& report) {
  bool accepted = false;
  for (const int64_t size : {1, 7, 9, 15, 17, 31, 33, 63, 65}) {
    const absl::StatusOr<Trial> resized = trial.Resized(axis, size);
    if (!resized.ok()) continue;
    const absl::StatusOr<CheckReport> check = resized->RunBriefly();
    if (!check.ok()) continue;
    ++report.arrangements;
    accepted |= size > 1;  // One element may merely broadcast.
    if (check->findings.empty()) continue;
    report.faults.push_back(Text("with axis ", axis, " of size ", size, ": ", check->findings[0]));
    return true;
  }
  return accepted;
}

}  // namespace

absl::StatusOr<KernelReport> CheckKernel(const KernelSample& sample) {
  RegisterOp({.name = kCopyOp, .prepare = PrepareCopy});
  if (sample.outputs < 1 || sample.threads < 1) {
    return Invalid("a sample needs at least one output and one thread");
  }
  if (std::ranges::any_of(sample.inputs, internal::IsOnDevice)) {
    return Invalid("an input is in a device's memory, but kernels run on the CPU");
  }
  const internal::ThreadCount threads(sample.threads);
  ALIQUOT_ASSIGN_OR_RETURN(const Trial trial, Trial::Make(sample));
  KernelReport report;
  ALIQUOT_RETURN_IF_ERROR(trial.Run(ForwardArrangements(trial), report));

  const std::vector<Tensor>& inputs = sample.inputs;
  for (int second = 0; second < std::ssize(inputs); ++second) {
    for (int first = 0; first < second; ++first) {
      if (!trial.IsVariable(first) || !trial.IsVariable(second) ||
          inputs[first].dtype() != inputs[second].dtype() ||
          inputs[first].shape() != inputs[second].shape()) {
        continue;
      }
      KernelSample twice = sample;
      twice.inputs[second] = inputs[first];
      RunVariation(std::move(twice),
                   {.name = Text("with one tensor as inputs ", first, " and ", second),
                    .twice = std::pair(first, second)},
                   report);
    }
  }
  const int rank = inputs.empty() ? 0 : inputs[0].shape().rank();
  for (int axis = 0; axis < rank; ++axis) {
    ALIQUOT_ASSIGN_OR_RETURN(const Trial emptied, trial.Resized(axis, 0));
    RunVariation(emptied.sample(), {Text("with axis ", axis, " empty")}, report);
  }
  // A fault that the sample shows would only be found again.
  if (!report.faults.empty() || rank == 0 || !trial.IsVariable(0)) return report;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (RunOddSizes(trial, axis, report)) break;
  }
  return report;
}

}  // namespace aliquot
