#include "runtime/model/load.h"

#include <algorithm>
#include <set>

#include "allocator/system/pages.h"
#include "kernels/target.h"
#include "kernels/threads.h"
#include "runtime/compile/phases.h"
#include "runtime/formats/spill.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"
#include "runtime/model/model_state.h"
#include "runtime/model/resident.h"
#include "runtime/weights/constants.h"
#include "runtime/weights/weight_cache.h"

namespace aliquot {
namespace internal {
namespace {

constexpr int kMaxThreads = 1024;

absl::Status CheckModelOptions(const ModelOptions& options) {
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Invalid("the number of threads is ", options.threads, ", not from 1 to ", kMaxThreads);
  }
  if (!ops::TargetVariableError().empty()) return Invalid(ops::TargetVariableError());
  if (options.allocator == nullptr) return Invalid("the allocator is null");
  for (const Allocator* allocator : {options.allocator, options.weight_allocator}) {
    if (allocator != nullptr && allocator->device_access() != nullptr) {
      return Invalid("the allocator gives a device's memory, but models run on the CPU");
    }
  }
  if (options.max_cached_plans < 1) return Invalid("max_cached_plans must be at least 1");
  if (options.weight_window && options.cache_dir.empty()) {
    return Invalid("a window of weights needs a cache folder, from which to read them again");
  }
  return absl::OkStatus();
}

absl::StatusOr<PackedGraph> PackGraph(Graph source, const ModelOptions& options,
                                      Allocator& folded) {
  const ThreadCount threads(options.threads);
  PackedGraph packed{.graph = std::move(source)};
  Graph& graph = packed.graph;
  if (graph.outputs.empty()) return Invalid("the graph has no outputs");
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  packed.metadata = std::exchange(graph.metadata, {});
  packed.outputs = std::exchange(graph.declared_outputs, {});
  if (packed.outputs.size() != graph.outputs.size()) {
    packed.outputs.assign(graph.outputs.size(), {});
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    packed.outputs[i].name = graph.values[graph.outputs[i]].name;
  }
  for (Value& value : graph.values) {
    value.type.reset();
    if (value.constant) value.type = TensorType{value.constant.dtype(), value.constant.shape()};
  }
  OwnContext own(options);
  own.context.folded = &folded;
  ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kLower, graph, own.context));
  ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kSimplify, graph, own.context));
  DropUnusedValues(graph);  // Or else each plan would copy them, several times over.
  return packed;
}

uint64_t IdentifyGraph(Graph& graph) {
  PackedGraph whole{.graph = std::move(graph)};
  const GraphImage image = EncodeGraph(whole);
  uint64_t hash = HashText(image.index);
  for (const auto& [offset, tensor] : image.pieces) {
    hash = HashBytes({tensor->raw(), tensor->bytes()}, hash);
  }
  graph = std::move(whole.graph);
  return hash;
}

// `pack` takes the weights, and all that it makes of them, from the allocator that it is given.
using Packer = absl::FunctionRef<absl::StatusOr<PackedGraph>(Allocator&)>;

// So that a load passes no limit, even one that it then turns out not to fit.
absl::StatusOr<PackedGraph> PackWithinLimits(const ModelOptions& options, Packer pack) {
  if (!options.weight_window && !options.total_memory_limit) return pack(DefaultAllocator());
  const Spill::Handle spill =
      Spill::Make(options.weight_window ? 0 : *options.total_memory_limit, options.cache_dir);
  absl::StatusOr<PackedGraph> packed = pack(*spill);
  if (packed.ok() || spill->failure().ok()) return packed;
  return absl::ResourceExhaustedError(spill->failure().message());
}

absl::StatusOr<PackedGraph> PackOrMap(const ModelOptions& options,
                                      absl::FunctionRef<absl::StatusOr<uint64_t>()> identify,
                                      Packer pack, std::vector<std::string>& warnings) {
  ALIQUOT_RETURN_IF_ERROR(CheckLoadGoesOn(options.stop));
  const auto pack_anew = [&] { return PackWithinLimits(options, pack); };
  if (options.cache_dir.empty()) return pack_anew();
  absl::StatusOr<uint64_t> identity = identify();
  if (identity.ok()) *identity = HashText(NamesOfLoadPasses(), *identity);
  return PackThroughCache(options, identity, pack_anew, warnings);
}

// Brings weights that are not mapped to where they will stay, unless they are past the total limit.
absl::Status HouseWeights(PackedGraph& packed, const ModelOptions& options) {
  const size_t bytes = ConstantBytes(packed.graph);
  if (packed.mapped_bytes > 0 || bytes > options.total_memory_limit.value_or(SIZE_MAX)) {
    return absl::OkStatus();
  }
  absl::Status status;
  if (options.weight_allocator != nullptr) {
    status = MoveConstants(packed.graph, *options.weight_allocator);
  } else if (options.total_memory_limit) {
    status = MoveSpilledConstants(packed.graph);
  }
  return Annotate(status, "the weights take ", bytes, " bytes");
}

absl::Status CheckInputNames(const ModelState& model) {
  std::set<std::string_view> names;
  for (const Model::Input& input : model.inputs) {
    if (!names.insert(input.name).second) {
      return Invalid("two inputs have the name '", input.name, "'");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckWindow(const ModelState& model) {
  if (model.window == nullptr) return absl::OkStatus();
  const size_t least = std::min(WeightWindow::LeastBytes(model.graph),
                                RoundUp(model.mapped_bytes + kHugePageBytes, kHugePageBytes));
  if (model.options.weight_window >= least) return absl::OkStatus();
  return Invalid("the window of weights needs at least ", least,
                 " bytes, to hold what one node reads");
}

// Says now whatever can be known without feeds: if the model is past its total limit and, with
// fixed shapes, all that is wrong with the graph.
absl::Status PlanAhead(ModelState& model) {
  bool fixed = true;
  for (size_t i = 0; i < model.inputs.size(); ++i) {
    const std::optional<Shape>& shape = model.inputs[i].shape;
    fixed &= !model.input_is_read[i] || (shape && std::ranges::count(*shape, kAnyDim) == 0);
  }
  if (!fixed && !model.options.total_memory_limit) return absl::OkStatus();
  const Context context = model.ContextFor(model.options.stop);
  Ledger::Claim claim(model.ledger, context);
  absl::StatusOr<Planned> planned = model.PlanSmallest(claim.RoomBeside({}), context);
  if (fixed && !absl::IsResourceExhausted(planned.status())) {
    ALIQUOT_RETURN_IF_ERROR(planned.status());
  }
  if (!model.options.total_memory_limit) return absl::OkStatus();
  const Program nothing;
  const bool is_telling =
      planned.ok() && !planned->program->awaits_values && planned->program->awaited_inputs.empty();
  const Program& program = is_telling ? *planned->program : nothing;
  // A step that is past its own limit says so when it runs.
  const size_t arena = std::min(program.arena_bytes, claim.RoomBeside({}).step);
  ALIQUOT_RETURN_IF_ERROR(claim.Require({arena, program.plan_bytes}, [&] { return program.peak; }));
  planned = Planned();
  if (!fixed) model.plans.Trim();
  return absl::OkStatus();
}

absl::StatusOr<Model> Assemble(PackedGraph packed, ModelOptions options,
                               std::vector<std::string> warnings) {
  ALIQUOT_RETURN_IF_ERROR(HouseWeights(packed, options));
  auto model = std::make_unique<ModelState>(std::move(packed), std::move(options));
  model->warnings = std::move(warnings);
  ALIQUOT_RETURN_IF_ERROR(CheckInputNames(*model));
  ALIQUOT_RETURN_IF_ERROR(CheckWindow(*model));
  const bool is_large = model->weight_bytes + model->mapped_bytes >= size_t{1} << 20;
  if (is_large && model->options.total_memory_limit) ReleaseHoles();
  ALIQUOT_RETURN_IF_ERROR(PlanAhead(*model));
  if (model->window != nullptr) model->window->Clear();
  if (is_large) ReleaseHoles();
  return ModelState::Wrap(std::move(model));
}

absl::StatusOr<Model> LoadSource(ModelSource& source, ImportOptions import, ModelOptions options) {
  const std::string name = source.path().empty() ? "the model" : source.path();
  const auto pack = [&](Allocator& allocator) -> absl::StatusOr<PackedGraph> {
    ImportNotes notes;
    import.allocator = &allocator;
    import.notes = &notes;
    ALIQUOT_ASSIGN_OR_RETURN(Graph graph, ImportModel(source, import));
    absl::StatusOr<PackedGraph> packed =
        Catching([&] { return PackGraph(std::move(graph), options, allocator); });
    if (!packed.ok()) return Annotate(packed.status(), name);
    packed->folded_defaults = std::move(notes.folded_defaults);
    packed->narrowed_bytes = notes.narrowed_bytes;
    return packed;
  };
  return Catching([&]() -> absl::StatusOr<Model> {
    const auto identify = [&] { return IdentifyModel(source, import); };
    std::vector<std::string> warnings;
    ALIQUOT_ASSIGN_OR_RETURN(PackedGraph packed, PackOrMap(options, identify, pack, warnings));
    if (import.external_files != nullptr) *import.external_files = source.ExternalPaths();
    absl::StatusOr<Model> model =
        Assemble(std::move(packed), std::move(options), std::move(warnings));
    return model.ok() ? std::move(model) : Annotate(model.status(), name);
  });
}

// The file stays open, and can give no other bytes than it has now.
absl::Status LetDefaultsBeFed(ModelState& model, ModelSource given, ImportOptions import) {
  const auto source = std::make_shared<ModelSource>(std::move(given));
  ALIQUOT_RETURN_IF_ERROR(SealOnnxModel(*source).status());
  import.external_files = nullptr;
  ModelOptions options = model.options;
  if (options.total_memory_limit) *options.total_memory_limit -= model.weight_bytes;
  const auto load = [source, import, options](const std::set<std::string>& fed,
                                              std::stop_token stop) {
    ImportOptions with_feeds = import;
    with_feeds.feeds.insert(with_feeds.feeds.end(), fed.begin(), fed.end());
    ModelOptions stoppable = options;
    stoppable.stop = std::move(stop);
    return LoadSource(*source, std::move(with_feeds), std::move(stoppable));
  };
  model.fed_defaults = std::make_unique<FedDefaults>(model.folded_defaults, load);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> LoadModel(const std::string& path, const ImportOptions& import,
                                ModelOptions options) {
  ALIQUOT_RETURN_IF_ERROR(CheckModelOptions(options));
  ALIQUOT_ASSIGN_OR_RETURN(ModelSource source, OpenModel(path, options.stop));
  ALIQUOT_ASSIGN_OR_RETURN(Model model, LoadSource(source, import, std::move(options)));
  if (ModelState& inside = ModelState::Of(model); !inside.folded_defaults.empty()) {
    ALIQUOT_RETURN_IF_ERROR(Annotate(LetDefaultsBeFed(inside, std::move(source), import), path));
  }
  return model;
}

absl::StatusOr<Model> LoadModel(std::span<const std::byte> onnx, const ImportOptions& import,
                                ModelOptions options) {
  ALIQUOT_RETURN_IF_ERROR(CheckModelOptions(options));
  ModelSource source(onnx, options.stop);
  return LoadSource(source, import, std::move(options));
}

}  // namespace internal

absl::StatusOr<Model> Model::Create(Graph graph, ModelOptions options) {
  using namespace internal;
  ALIQUOT_RETURN_IF_ERROR(CheckModelOptions(options));
  if (HasConstantOnDevice(graph)) {
    return Invalid("a constant is in a device's memory, but models run on the CPU");
  }
  return Catching([&]() -> absl::StatusOr<Model> {
    const auto identify = [&]() -> absl::StatusOr<uint64_t> { return IdentifyGraph(graph); };
    const auto pack = [&](Allocator& folded) {
      return PackGraph(std::move(graph), options, folded);
    };
    std::vector<std::string> warnings;
    ALIQUOT_ASSIGN_OR_RETURN(PackedGraph packed, PackOrMap(options, identify, pack, warnings));
    graph = {};
    return Assemble(std::move(packed), std::move(options), std::move(warnings));
  });
}

absl::StatusOr<Model> Model::Load(const std::string& path, ModelOptions options) {
  return internal::LoadModel(path, {}, std::move(options));
}

absl::StatusOr<Model> Model::LoadBytes(std::span<const std::byte> onnx, ModelOptions options) {
  return internal::LoadModel(onnx, {}, std::move(options));
}

const std::vector<Model::Output>& Model::outputs() const { return state_->outputs; }
const Metadata& Model::metadata() const { return state_->metadata; }
const std::vector<std::string>& Model::warnings() const { return state_->warnings; }

}  // namespace aliquot
