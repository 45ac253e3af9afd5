#include "runtime/formats/model_file.h"

#include <absl/strings/match.h>

#include "aliquot/runtime/onnx/import.h"
#include "aliquot/runtime/tensorflow/import.h"
#include "runtime/formats/onnx/survey.h"
#include "runtime/formats/wrong_file.h"
#include "runtime/graph/prepare.h"

namespace aliquot {
namespace internal {
namespace {

FileKind KindOfModel(const std::string& path) {
  return IsGraphDef(path) ? FileKind::kGraphDef : FileKind::kOnnxModel;
}

absl::StatusOr<Graph> ImportAs(FileKind kind, ModelSource& source, const ImportOptions& options) {
  const auto read = kind == FileKind::kGraphDef ? ReadTensorFlowGraph : ReadOnnxGraph;
  absl::StatusOr<Graph> graph = Catching([&] { return read(source, options); });
  if (graph.ok()) return graph;
  if (source.path().empty()) return AtBytes(graph.status(), source.file());
  return AtFile(graph.status(), source.path(), kind);
}

absl::StatusOr<Graph> ImportAs(FileKind kind, const std::string& path,
                               const ImportOptions& options) {
  absl::StatusOr<ModelSource> source = ModelSource::Open(path);
  if (!source.ok()) return AtFile(source.status(), path, kind);
  return ImportAs(kind, *source, options);
}

}  // namespace

bool IsGraphDef(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".pb") || IsTextGraphDef(path);
}

bool IsTextGraphDef(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".pbtxt"); }

absl::StatusOr<ModelSource> OpenModel(const std::string& path, std::stop_token stop) {
  absl::StatusOr<ModelSource> source = ModelSource::Open(path, std::move(stop));
  if (source.ok()) return source;
  return AtFile(source.status(), path, KindOfModel(path));
}

absl::StatusOr<Graph> ImportModel(ModelSource& source, const ImportOptions& options) {
  return ImportAs(KindOfModel(source.path()), source, options);
}

absl::StatusOr<Graph> ImportModel(const std::string& path, const ImportOptions& options) {
  return ImportAs(KindOfModel(path), path, options);
}

absl::StatusOr<uint64_t> IdentifyModel(ModelSource& source, const ImportOptions& options) {
  const bool is_graph_def = IsGraphDef(source.path());
  ALIQUOT_ASSIGN_OR_RETURN(uint64_t hash, is_graph_def ? source.Seal() : SealOnnxModel(source));
  for (const std::string& fetch : options.fetches) hash = HashText("fetch " + fetch, hash);
  if (!is_graph_def) {
    ALIQUOT_ASSIGN_OR_RETURN(const auto fed, DefaultsAmong(source, options.feeds));
    for (const std::string& feed : fed) hash = HashText("feed " + feed, hash);
    return HashText(Text(options.narrows), hash);
  }
  hash = HashText(Text(IsTextGraphDef(source.path()), options.invents_other_feeds), hash);
  for (const std::string& feed : options.feeds) {
    hash = HashText("feed " + feed, hash);
    if (!options.type_of_feed) continue;
    const absl::StatusOr<DType> dtype = options.type_of_feed(feed);
    if (dtype.ok()) hash = HashText(NameOf(*dtype), hash);
  }
  return hash;
}

}  // namespace internal

absl::StatusOr<Graph> ImportOnnx(const std::string& path) {
  return internal::ImportAs(internal::FileKind::kOnnxModel, path, {.narrows = false});
}

absl::StatusOr<Graph> ImportGraphDef(const std::string& path, const GraphDefOptions& options) {
  return internal::ImportAs(internal::FileKind::kGraphDef, path, {options.feeds, options.fetches});
}

}  // namespace aliquot
