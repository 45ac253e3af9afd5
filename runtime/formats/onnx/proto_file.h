// An ONNX file and the values of its tensors.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#define ONNX_ML 1  // The variant of the messages that distributions build.
#include <onnx/onnx_pb.h>

#include "runtime/formats/file.h"
#include "runtime/formats/tensor_pool.h"

namespace aliquot::internal {

// The type that ONNX gives this number, if tensors can have it.
absl::StatusOr<DType> DTypeFromOnnx(int64_t number);

// Parsing leaves large values in the file, from where they go straight into tensors, so that a
// weight is never in memory twice. Errors do not name the file.
class ProtoFile {
 public:
  static absl::StatusOr<ProtoFile> Open(const std::string& path);

  // Call one of these, once. The message must stay where it is while tensors are loaded.
  absl::Status Parse(onnx::ModelProto& model);
  absl::Status Parse(onnx::TensorProto& tensor);

  // The values of a tensor in the parsed message, wherever they are kept. `transposed` is as for
  // TensorPool::Read.
  absl::StatusOr<Tensor> Load(const onnx::TensorProto& proto, bool* transposed = nullptr);

  // The real paths of the files that Load has read external data from.
  std::vector<std::string> ExternalFiles() const;

 private:
  class Skimmer;

  // A field of a TensorProto that was left in the file.
  struct Extent {
    int field = 0;
    int offset = 0;
    int bytes = 0;
  };

  ProtoFile(std::string path, InputFile file) : path_(std::move(path)), file_(std::move(file)) {}
  absl::StatusOr<Tensor> LoadExternal(const onnx::TensorProto& proto, DType dtype,
                                      const Shape& shape, size_t bytes, bool* transposed);

  std::string path_;
  InputFile file_;
  std::map<const onnx::TensorProto*, Extent> extents_;
  std::map<std::string, uint64_t> external_bytes_read_;  // By real path.
  std::set<std::string> external_paths_;                 // As the model names them.
  TensorPool pool_;
};

}  // namespace aliquot::internal
