#include "runtime/formats/model_file.h"

#include <absl/strings/match.h>

#include "aliquot/runtime/onnx/import.h"
#include "aliquot/runtime/tensorflow/import.h"
#include "runtime/formats/wrong_file.h"
#include "runtime/graph/prepare.h"

namespace aliquot {
namespace internal {
namespace {

absl::StatusOr<Graph> ImportAs(FileKind kind, const std::string& path,
                               const ImportOptions& options) {
  const auto read = kind == FileKind::kGraphDef ? ReadTensorFlowGraph : ReadOnnxGraph;
  absl::StatusOr<Graph> graph = Catching([&] { return read(path, options); });
  if (graph.ok()) return graph;
  return AtFile(graph.status(), path, kind);
}

}  // namespace

bool IsGraphDef(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".pb") || absl::EndsWithIgnoreCase(path, ".pbtxt");
}

absl::StatusOr<Graph> ImportModel(const std::string& path, const ImportOptions& options) {
  return ImportAs(IsGraphDef(path) ? FileKind::kGraphDef : FileKind::kOnnxModel, path, options);
}

}  // namespace internal

absl::StatusOr<Graph> ImportOnnx(const std::string& path) {
  return internal::ImportAs(internal::FileKind::kOnnxModel, path, {});
}

absl::StatusOr<Graph> ImportGraphDef(const std::string& path, const GraphDefOptions& options) {
  return internal::ImportAs(internal::FileKind::kGraphDef, path, {options.feeds, options.fetches});
}

}  // namespace aliquot
