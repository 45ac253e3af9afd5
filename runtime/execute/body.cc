#include "runtime/execute/body.h"

#include "runtime/compile/compile.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/code_cache.h"

namespace aliquot::internal {
namespace {

thread_local const ModelOptions* body_options = nullptr;

struct CompiledBody final : GeneratedCode {
  size_t bytes() const override {
    constexpr size_t kBytesPerInstruction = 2048;  // With its node, values and kernel.
    return kBytesPerInstruction * (1 + (program.ok() ? (*program)->instructions.size() : 0));
  }

  std::shared_ptr<const Graph> source;  // Its address is in the key, so it must not be used again.
  absl::StatusOr<std::unique_ptr<Program>> program;
};

absl::StatusOr<std::shared_ptr<const Program>> FindBody(
    const std::shared_ptr<const Graph>& body, const std::string& details,
    absl::FunctionRef<absl::Status(Graph&, const ModelOptions&)> specialize) {
  ModelOptions options = body_options != nullptr ? *body_options : ModelOptions();
  options.memory_limit.reset();  // It holds for the outermost step, which counts the scratch.
  const std::string key =
      Text("body ", body.get(), " ", options.alias, options.forward, options.plan,
           options.prefer == Prefer::kMemory, options.threads, " ", details);
  const auto found = CodeCache::Find<CompiledBody>(key, [&] {
    auto made = std::make_shared<CompiledBody>();
    made->source = body;
    Graph graph = *body;
    const absl::Status status = specialize(graph, options);
    made->program = status.ok() ? Compile(std::move(graph), options) : status;
    if (absl::IsResourceExhausted(made->program.status())) throw std::bad_alloc();
    return made;
  });
  ALIQUOT_RETURN_IF_ERROR(found->program.status());
  return std::shared_ptr<const Program>(found, found->program->get());
}

}  // namespace

BodyOptions::BodyOptions(const ModelOptions& options)
    : outer_(std::exchange(body_options, &options)) {}

BodyOptions::~BodyOptions() { body_options = outer_; }

void BindInput(Graph& graph, size_t input, Tensor value) {
  const ValueId unread = graph.AddValue("");
  Value& bound = graph.values[std::exchange(graph.inputs[input].value, unread)];
  bound.type = TensorType{value.dtype(), value.shape()};
  bound.constant = std::move(value);
}

absl::StatusOr<std::shared_ptr<const Program>> SpecializeBody(
    const std::shared_ptr<const Graph>& body, std::span<const BodyInput> inputs,
    std::string_view variant, absl::FunctionRef<void(Graph&)> edit) {
  if (inputs.size() != body->inputs.size()) {
    return Invalid("its body has ", body->inputs.size(), " inputs, but is given ", inputs.size());
  }
  std::ostringstream details;
  details << variant;
  for (const auto& [type, value] : inputs) {
    details << ' ' << type << (value ? '=' : ' ')
            << std::string_view(reinterpret_cast<const char*>(value.raw()), value.bytes());
  }
  return FindBody(body, details.str(),
                  [&](Graph& graph, const ModelOptions& options) -> absl::Status {
                    for (size_t i = 0; i < inputs.size(); ++i) {
                      graph.values[graph.inputs[i].value].type = inputs[i].type;
                      if (!inputs[i].value) continue;
                      // The program outlives the step whose tensor this may be.
                      ALIQUOT_ASSIGN_OR_RETURN(Tensor value, inputs[i].value.Clone());
                      BindInput(graph, i, std::move(value));
                    }
                    edit(graph);
                    ALIQUOT_RETURN_IF_ERROR(Settle(graph, options.threads));
                    for (const Phase phase : {Phase::kFuse, Phase::kLayout, Phase::kCut}) {
                      ALIQUOT_RETURN_IF_ERROR(RunPhase(phase, graph, options));
                    }
                    return absl::OkStatus();
                  });
}

absl::StatusOr<std::shared_ptr<const Program>> CompileBody(
    const std::shared_ptr<const Graph>& body) {
  return FindBody(body, "", [](Graph&, const ModelOptions&) { return absl::OkStatus(); });
}

}  // namespace aliquot::internal
