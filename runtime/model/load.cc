#include "runtime/model/load.h"

#include <malloc.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "kernels/threads.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/graph_index.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"
#include "runtime/model/model_state.h"
#include "runtime/weights/constants.h"
#include "runtime/weights/stamp.h"
#include "runtime/weights/weight_cache.h"

namespace aliquot {
namespace internal {
namespace {

constexpr int kMaxThreads = 1024;

absl::Status CheckModelOptions(const ModelOptions& options) {
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Invalid("the number of threads is ", options.threads, ", not from 1 to ", kMaxThreads);
  }
  if (options.allocator == nullptr) return Invalid("the allocator is null");
  for (const Allocator* allocator : {options.allocator, options.weight_allocator}) {
    if (allocator != nullptr && allocator->device_access() != nullptr) {
      return Invalid("the allocator gives a device's memory, but models run on the CPU");
    }
  }
  if (options.max_cached_plans < 1) return Invalid("max_cached_plans must be at least 1");
  return absl::OkStatus();
}

absl::StatusOr<PackedGraph> PackGraph(Graph source, const ModelOptions& options) {
  const ThreadCount threads(options.threads);
  PackedGraph packed{.graph = std::move(source)};
  Graph& graph = packed.graph;
  if (graph.outputs.empty()) return Invalid("the graph has no outputs");
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  packed.output_names.reserve(graph.outputs.size());
  for (const ValueId output : graph.outputs) {
    packed.output_names.push_back(graph.values[output].name);
  }
  for (Value& value : graph.values) {
    value.type.reset();
    if (value.constant) value.type = TensorType{value.constant.dtype(), value.constant.shape()};
  }
  ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kLower, graph, options));
  ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kSimplify, graph, options));
  return packed;
}

CacheRequest RequestForGraph(Graph& graph, const std::string& folder) {
  PackedGraph whole{.graph = std::move(graph)};
  const GraphImage image = EncodeGraph(whole);
  uint64_t hash = HashBytes(as_bytes(std::span(image.index)));
  for (const GraphImage::Piece& piece : image.pieces) hash = HashBytes(piece.bytes, hash);
  graph = std::move(whole.graph);
  return {folder, "graph", Text(hash)};
}

// The folder is resolved but not the file, whose external data lies beside the link.
std::filesystem::path FullPath(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::path whole = std::filesystem::absolute(path, ignored);
  return weakly_canonical(whole.parent_path(), ignored) / whole.filename();
}

CacheRequest RequestForFile(const std::string& path, const ImportOptions& import,
                            const std::string& folder) {
  const std::filesystem::path full = FullPath(path);
  CacheRequest request{folder, full.stem().string(), full.string()};
  for (const std::string& fetch : import.fetches) request.identity += Text('\0', "fetch ", fetch);
  if (!IsGraphDef(path)) return request;
  request.identity += Text('\0', import.invents_other_feeds);
  for (const std::string& feed : import.feeds) {
    request.identity += Text('\0', "feed ", feed);
    if (!import.type_of_feed) continue;
    const absl::StatusOr<DType> dtype = import.type_of_feed(feed);
    if (dtype.ok()) request.identity += Text('\0', *dtype);
  }
  return request;
}

absl::StatusOr<PackedGraph> PackFile(const std::string& path, ImportOptions import,
                                     const ModelOptions& options) {
  std::vector<std::string> sources;
  import.external_files = &sources;
  ALIQUOT_ASSIGN_OR_RETURN(Graph graph, ImportModel(path, import));
  absl::StatusOr<PackedGraph> packed =
      Catching([&] { return PackGraph(std::move(graph), options); });
  if (!packed.ok()) return Annotate(packed.status(), path);
  sources.insert(sources.begin(), path);
  for (std::string& source : sources) source = FullPath(source).string();
  packed->sources = std::move(sources);
  return packed;
}

absl::Status DescribeInputs(ModelState& model) {
  const Graph& graph = model.graph;
  const GraphIndex index(graph);
  std::set<std::string_view> names;
  for (const GraphInput& input : graph.inputs) {
    const std::string& name = graph.values[input.value].name;
    if (!names.insert(name).second) return Invalid("two inputs have the name '", name, "'");
    const bool read = !index.readers(input.value).empty() || index.is_output(input.value);
    model.input_is_read.push_back(read);
    model.inputs.push_back(
        {name, input.dtype, input.shape, input.dim_names, read && !input.fallback});
  }
  return absl::OkStatus();
}

// Says now whatever can be known without feeds: if the model is past its total limit and, with
// fixed shapes, all that is wrong with the graph.
absl::Status PlanAhead(ModelState& model) {
  std::vector<FeedForm> smallest(model.inputs.size());
  bool fixed = true;
  for (size_t i = 0; i < smallest.size(); ++i) {
    if (!model.input_is_read[i]) continue;
    const std::optional<Shape>& declared = model.inputs[i].shape;
    fixed = fixed && declared && std::ranges::count(*declared, kAnyDim) == 0;
    std::ranges::replace(smallest[i].shape.emplace(declared.value_or(Shape())), kAnyDim, 1);
  }
  ALIQUOT_RETURN_IF_ERROR(
      model.total_limit.Apply(model.options, model.graph, model.weight_bytes, smallest, fixed));
  if (!fixed) return absl::OkStatus();
  const absl::Status status = model.plans.For(model.graph, std::move(smallest), 0).status();
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

absl::StatusOr<Model> Assemble(PackedGraph packed, ModelOptions options,
                               std::vector<std::string> warnings) {
  if (options.weight_allocator != nullptr && packed.mapped_bytes == 0) {
    ALIQUOT_RETURN_IF_ERROR(Annotate(MoveConstants(packed.graph, *options.weight_allocator),
                                     "the weights take ", ConstantBytes(packed.graph), " bytes"));
  }
  auto model = std::make_unique<ModelState>();
  model->options = std::move(options);
  model->graph = std::move(packed.graph);
  model->output_names = std::move(packed.output_names);
  model->warnings = std::move(warnings);
  model->mapped_bytes = packed.mapped_bytes;
  model->weight_bytes = packed.mapped_bytes == 0 ? ConstantBytes(model->graph) : 0;
  ALIQUOT_RETURN_IF_ERROR(DescribeInputs(*model));
  ALIQUOT_RETURN_IF_ERROR(PlanAhead(*model));
  // What was parsed and folded has left holes, which no size would count.
  if (model->weight_bytes + model->mapped_bytes >= size_t{1} << 20) {
    DefaultAllocator().Trim();
    malloc_trim(0);
  }
  return ModelState::Wrap(std::move(model));
}

}  // namespace

absl::StatusOr<Model> LoadModel(const std::string& path, const ImportOptions& import,
                                ModelOptions options) {
  ALIQUOT_RETURN_IF_ERROR(CheckModelOptions(options));
  return Catching([&]() -> absl::StatusOr<Model> {
    const auto pack = [&] { return PackFile(path, import, options); };
    std::vector<std::string> warnings;
    ALIQUOT_ASSIGN_OR_RETURN(
        PackedGraph packed,
        options.cache_dir.empty()
            ? pack()
            : PackThroughCache(RequestForFile(path, import, options.cache_dir), pack, warnings));
    if (import.external_files != nullptr) {
      import.external_files->assign(packed.sources.begin() + 1, packed.sources.end());
    }
    absl::StatusOr<Model> model =
        Assemble(std::move(packed), std::move(options), std::move(warnings));
    return model.ok() ? std::move(model) : Annotate(model.status(), path);
  });
}

}  // namespace internal

absl::StatusOr<Model> Model::Create(Graph graph, ModelOptions options) {
  using namespace internal;
  ALIQUOT_RETURN_IF_ERROR(CheckModelOptions(options));
  if (HasConstantOnDevice(graph)) {
    return Invalid("a constant is in a device's memory, but models run on the CPU");
  }
  return Catching([&]() -> absl::StatusOr<Model> {
    const auto pack = [&] { return PackGraph(std::move(graph), options); };
    std::vector<std::string> warnings;
    ALIQUOT_ASSIGN_OR_RETURN(
        PackedGraph packed,
        options.cache_dir.empty()
            ? pack()
            : PackThroughCache(RequestForGraph(graph, options.cache_dir), pack, warnings));
    graph = {};
    return Assemble(std::move(packed), std::move(options), std::move(warnings));
  });
}

absl::StatusOr<Model> Model::Load(const std::string& path, ModelOptions options) {
  return internal::LoadModel(path, {}, std::move(options));
}

const std::vector<std::string>& Model::warnings() const { return state_->warnings; }

}  // namespace aliquot
