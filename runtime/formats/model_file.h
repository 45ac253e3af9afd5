// Reads a model in the format that its name tells. The command and the bindings all come this way.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

struct ImportOptions {
  // Tensors that the caller gives: any of a GraphDef's, or inputs of an ONNX model.
  std::vector<std::string> feeds;
  // The outputs, in order. If there are none: the model's own.
  std::vector<std::string> fetches;
  // If not null, it is asked for the type of a feed where the graph does not tell.
  std::function<absl::StatusOr<DType>(const std::string& feed)> type_of_feed;
  // Whether the caller makes up values for the inputs that `feeds` leaves out.
  bool invents_other_feeds = false;
  // If not null, it gets the paths of the files that hold the model's external data.
  std::vector<std::string>* external_files = nullptr;
};

// Whether the name ends in .pb or .pbtxt, in either case. Any other is that of an ONNX model.
bool IsGraphDef(const std::string& path);

// Errors name the file, and say what it is if it is something else. Thread-safe.
absl::StatusOr<Graph> ImportModel(const std::string& path, const ImportOptions& options = {});

// The two readers that ImportModel chooses from. Their errors do not name the file.
absl::StatusOr<Graph> ReadOnnxGraph(const std::string& path, const ImportOptions& options);
absl::StatusOr<Graph> ReadTensorFlowGraph(const std::string& path, const ImportOptions& options);

}  // namespace aliquot::internal
