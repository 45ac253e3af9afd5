// An ONNX file and the values of its tensors.
#pragma once

#include <map>

#define ONNX_ML 1  // The variant of the messages that distributions build.
#include <onnx/onnx_pb.h>

#include "runtime/formats/model_source.h"
#include "runtime/formats/tensor_pool.h"

namespace aliquot::internal {

// The type that ONNX gives this number, if tensors can have it.
absl::StatusOr<DType> DTypeFromOnnx(int64_t number);

// The numbers of uint4 and int4, which are newer than some distributions' ONNX.
inline constexpr int kOnnxUint4 = 21, kOnnxInt4 = 22;
constexpr bool HasNibbles(int64_t number) { return number == kOnnxUint4 || number == kOnnxInt4; }

// Parsing leaves large values in the file, from where they go straight into tensors, so that a
// weight is never in memory twice. Errors do not name the file.
class ProtoFile {
 public:
  // The source must outlive it. Large tensors come from `allocator`.
  explicit ProtoFile(ModelSource& source, Allocator& allocator = DefaultAllocator())
      : source_(source), pool_(allocator) {}

  // Call one of these, once. The message must stay where it is while tensors are loaded.
  absl::Status Parse(onnx::ModelProto& model);
  absl::Status Parse(onnx::TensorProto& tensor);

  // The values of a tensor in the parsed message, wherever they are kept.
  absl::StatusOr<Tensor> Load(const onnx::TensorProto& proto, Leeway leeway = {});
  // The same for 4-bit elements, as uint8: in rows if the last size is even, and otherwise flat.
  absl::StatusOr<Tensor> LoadNibbles(const onnx::TensorProto& proto);

 private:
  class Skimmer;

  // A field of a TensorProto that was left in the file.
  struct Extent {
    int field = 0;
    int offset = 0;
    int bytes = 0;
  };

  absl::StatusOr<Tensor> LoadAs(const onnx::TensorProto& proto, DType dtype, const Shape& shape,
                                Leeway leeway);
  absl::StatusOr<Tensor> LoadExternal(const onnx::TensorProto& proto, DType dtype,
                                      const Shape& shape, size_t bytes, Leeway leeway);

  ModelSource& source_;
  std::map<const onnx::TensorProto*, Extent> extents_;
  TensorPool pool_;
};

}  // namespace aliquot::internal
