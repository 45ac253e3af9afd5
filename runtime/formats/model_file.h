// Reads a model in the format that its name tells. The command and the bindings all come this way.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/runtime/graph.h"
#include "runtime/formats/model_source.h"

namespace aliquot::internal {

struct ImportNotes {
  std::vector<DeclaredOutput>
      folded_defaults;  // Inputs of the file that the graph has as constants.
  size_t narrowed_bytes = 0;
};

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
  // Gives the large tensors of an ONNX model.
  Allocator* allocator = &DefaultAllocator();
  // Whether float32 weights of products and tables are read in 16 bits, where that loses nothing.
  bool narrows = true;
  ImportNotes* notes = nullptr;  // If not null, it is filled in.
};

// Whether the name ends in .pb or .pbtxt, in either case. Any other is that of an ONNX model.
bool IsGraphDef(const std::string& path);
bool IsTextGraphDef(const std::string& path);

// The errors of these three name the file, and say what it is if it is something else. Thread-safe.
absl::StatusOr<ModelSource> OpenModel(const std::string& path, std::stop_token stop = {});
absl::StatusOr<Graph> ImportModel(ModelSource& source, const ImportOptions& options);
absl::StatusOr<Graph> ImportModel(const std::string& path, const ImportOptions& options = {});

// Seals the source, and gives a hash of all that ImportModel's graph then depends on.
absl::StatusOr<uint64_t> IdentifyModel(ModelSource& source, const ImportOptions& options);

// What those choose from. Their errors do not name the file.
absl::StatusOr<Graph> ReadOnnxGraph(ModelSource& source, const ImportOptions& options);
absl::StatusOr<Graph> ReadTensorFlowGraph(ModelSource& source, const ImportOptions& options);
absl::StatusOr<uint64_t> SealOnnxModel(ModelSource& source);

// These two read no weights. The first gives the model without them, which is enough to infer its
// shapes. The second fails if it has an op that the runtime lacks.
absl::StatusOr<std::string> OutlineOnnxModel(ModelSource& source);
absl::Status CheckOnnxOps(ModelSource& source);

}  // namespace aliquot::internal
