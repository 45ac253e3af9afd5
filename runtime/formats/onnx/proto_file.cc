#include "runtime/formats/onnx/proto_file.h"

#include <climits>
#include <cstring>
#include <optional>

#include <absl/strings/numbers.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "aliquot/allocator/status.h"
#include "runtime/formats/file_stream.h"
#include "runtime/formats/model_file.h"
#include "runtime/graph/missing_ops.h"

namespace aliquot::internal {
namespace {

namespace io = google::protobuf::io;
using onnx::TensorProto;

// A field's tag is its number, and in the low bits how its value is encoded.
constexpr int kWireTypeBits = 3;
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

constexpr int kLargeFieldBytes = 4096;
constexpr int kMaxSkimmedDepth = 100;  // Of messages, as protobuf has it.
constexpr int kNodeMetadataField = 9;  // Newer than some distributions' ONNX.

// The field in which a tensor of this type keeps its values, unless they are raw.
int TypedField(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
    case DType::kComplex64:
      return TensorProto::kFloatDataFieldNumber;
    case DType::kFloat64:
    case DType::kComplex128:
      return TensorProto::kDoubleDataFieldNumber;
    case DType::kInt64:
      return TensorProto::kInt64DataFieldNumber;
    case DType::kUint32:
    case DType::kUint64:
      return TensorProto::kUint64DataFieldNumber;
    default:
      return TensorProto::kInt32DataFieldNumber;
  }
}

absl::Status CheckLength(DType dtype, const Shape& shape, size_t needed, uint64_t given) {
  if (needed == given) return absl::OkStatus();
  return Invalid(dtype, shape, " takes ", needed, " bytes, but its data has ", given);
}

// A tensor of the numbers in a field. Types narrower than the field's keep their low bytes.
template <typename Field>
absl::StatusOr<Tensor> FromField(const Field& numbers, DType dtype, const Shape& shape,
                                 size_t bytes) {
  const size_t width = std::min(sizeof(*numbers.data()), SizeOf(dtype));
  ALIQUOT_RETURN_IF_ERROR(CheckLength(dtype, shape, bytes, numbers.size() * width));
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  for (size_t i = 0; i * width < bytes; ++i) {
    std::memcpy(tensor.raw() + i * width, numbers.data() + i, width);
  }
  NormalizeBools(tensor);
  return tensor;
}

absl::StatusOr<Tensor> FromMessage(const TensorProto& proto, DType dtype, const Shape& shape,
                                   size_t bytes) {
  if (proto.has_raw_data()) return FromField(proto.raw_data(), dtype, shape, bytes);
  switch (TypedField(dtype)) {
    case TensorProto::kFloatDataFieldNumber:
      return FromField(proto.float_data(), dtype, shape, bytes);
    case TensorProto::kDoubleDataFieldNumber:
      return FromField(proto.double_data(), dtype, shape, bytes);
    case TensorProto::kInt64DataFieldNumber:
      return FromField(proto.int64_data(), dtype, shape, bytes);
    case TensorProto::kUint64DataFieldNumber:
      return FromField(proto.uint64_data(), dtype, shape, bytes);
    default:
      return FromField(proto.int32_data(), dtype, shape, bytes);
  }
}

void ListExternalData(const onnx::GraphProto& graph, std::set<std::string>& locations);

void ListExternalData(const TensorProto& tensor, std::set<std::string>& locations) {
  for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
    if (entry.key() == "location" && tensor.data_location() == TensorProto::EXTERNAL) {
      locations.insert(entry.value());
    }
  }
}

void ListExternalData(const onnx::NodeProto& node, std::set<std::string>& locations) {
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    ListExternalData(attribute.t(), locations);
    ListExternalData(attribute.g(), locations);
  }
}

void ListExternalData(const onnx::GraphProto& graph, std::set<std::string>& locations) {
  for (const TensorProto& tensor : graph.initializer()) ListExternalData(tensor, locations);
  for (const onnx::NodeProto& node : graph.node()) ListExternalData(node, locations);
}

}  // namespace

// Walks down the large fields that lead to a tensor's values, and has protobuf parse the rest.
class ProtoFile::Skimmer {
 public:
  template <typename Message>
  static absl::Status Parse(ProtoFile& owner, Message& message, const char* what) {
    const uint64_t size = owner.source_.file().size();
    if (size >= INT_MAX) {
      return Invalid("it has ", size, " bytes, past protobuf's limit of 2 GiB: use external data");
    }
    Skimmer skimmer(owner);
    if (size > 0 && skimmer.Skim(message, static_cast<int>(size))) return absl::OkStatus();
    ALIQUOT_RETURN_IF_ERROR(skimmer.stream_.status());
    return Invalid("it is not an ONNX ", what, ", or it is truncated");
  }

 private:
  explicit Skimmer(ProtoFile& owner)
      : extents_(owner.extents_), stream_(owner.source_.file()), in_(stream_.get()) {}

  // Reads the next `bytes` into `message`.
  template <typename Message>
  bool Skim(Message& message, int bytes) {
    if (++depth_ > kMaxSkimmedDepth) return false;
    const int end = in_.CurrentPosition() + bytes;
    std::string rest;
    {
      io::StringOutputStream rest_stream(&rest);
      io::CodedOutputStream out(&rest_stream);
      while (in_.CurrentPosition() < end) {
        const uint32_t tag = in_.ReadTag();
        const uint32_t wire_type = tag % (1 << kWireTypeBits);
        if (wire_type != kLengthDelimited) {
          if (!CopyNumber(tag, wire_type, out)) return false;
          continue;
        }
        int length = 0;
        if (!in_.ReadVarintSizeAsInt(&length) || length > end - in_.CurrentPosition()) return false;
        const auto field = static_cast<int>(tag >> kWireTypeBits);
        const std::optional<bool> taken = Take(message, field, length);
        if (!(taken ? *taken : Copy(tag, length, out))) return false;
      }
    }
    --depth_;
    return in_.CurrentPosition() == end && message.MergeFromString(rest);
  }

  // ONNX has no groups, which are the only other encoding.
  bool CopyNumber(uint32_t tag, uint32_t wire_type, io::CodedOutputStream& out) {
    out.WriteTag(tag);
    uint64_t number = 0;
    if (wire_type == kVarint) {
      if (tag == 0 || !in_.ReadVarint64(&number)) return false;
      out.WriteVarint64(number);
      return true;
    }
    const int bytes = wire_type == kFixed64 ? 8 : wire_type == kFixed32 ? 4 : 0;
    if (bytes == 0 || !in_.ReadRaw(&number, bytes)) return false;
    out.WriteRaw(&number, bytes);
    return true;
  }

  bool Copy(uint32_t tag, int length, io::CodedOutputStream& out) {
    if (!in_.ReadString(&field_, length)) return false;
    out.WriteTag(tag);
    out.WriteVarint32(length);
    out.WriteString(field_);
    return true;
  }

  // Each reads a field and says whether it was sound, or returns nothing and leaves it unread.
  std::optional<bool> Take(onnx::ModelProto& model, int field, int bytes) {
    if (field != onnx::ModelProto::kGraphFieldNumber) return std::nullopt;
    return Skim(*model.mutable_graph(), bytes);
  }
  std::optional<bool> Take(onnx::GraphProto& graph, int field, int bytes) {
    if (field == onnx::GraphProto::kNodeFieldNumber) return Skim(*graph.add_node(), bytes);
    if (field != onnx::GraphProto::kInitializerFieldNumber) return std::nullopt;
    return Skim(*graph.add_initializer(), bytes);
  }
  std::optional<bool> Take(onnx::NodeProto& node, int field, int bytes) {
    // Exporters put stack traces there, which outweigh the rest of the graph.
    if (field == onnx::NodeProto::kDocStringFieldNumber || field == kNodeMetadataField) {
      return in_.Skip(bytes);
    }
    if (field != onnx::NodeProto::kAttributeFieldNumber) return std::nullopt;
    return Skim(*node.add_attribute(), bytes);
  }
  std::optional<bool> Take(onnx::AttributeProto& attribute, int field, int bytes) {
    if (field == onnx::AttributeProto::kGFieldNumber) return Skim(*attribute.mutable_g(), bytes);
    if (field != onnx::AttributeProto::kTFieldNumber) return std::nullopt;
    return Skim(*attribute.mutable_t(), bytes);
  }
  std::optional<bool> Take(TensorProto& tensor, int field, int bytes) {
    // Packed floats are laid out like raw bytes.
    const bool verbatim = field == TensorProto::kRawDataFieldNumber ||
                          field == TensorProto::kFloatDataFieldNumber ||
                          field == TensorProto::kDoubleDataFieldNumber;
    if (!verbatim || bytes < kLargeFieldBytes) return std::nullopt;
    return extents_.emplace(&tensor, Extent{field, in_.CurrentPosition(), bytes}).second &&
           in_.Skip(bytes);
  }

  std::map<const TensorProto*, Extent>& extents_;
  FileStream stream_;
  io::CodedInputStream in_;
  std::string field_;
  int depth_ = 0;
};

absl::StatusOr<DType> DTypeFromOnnx(int64_t number) {
  if (std::in_range<uint8_t>(number) && SizeOf(static_cast<DType>(number)) > 0) {
    return static_cast<DType>(number);
  }
  if (number == TensorProto::UNDEFINED) return Invalid("it has no element type");
  if (number == TensorProto::STRING) return Unsupported("strings are not supported");
  return Unsupported("the element type ", OnnxTypeName(number), " is not supported here");
}

absl::StatusOr<uint64_t> SealOnnxModel(ModelSource& source) {
  ALIQUOT_ASSIGN_OR_RETURN(const uint64_t hash, source.Seal());
  onnx::ModelProto model;
  ALIQUOT_RETURN_IF_ERROR(ProtoFile(source).Parse(model));
  std::set<std::string> locations;
  ListExternalData(model.graph(), locations);
  for (const onnx::FunctionProto& function : model.functions()) {
    for (const onnx::NodeProto& node : function.node()) ListExternalData(node, locations);
  }
  return source.SealExternal(locations, hash);
}

absl::Status ProtoFile::Parse(onnx::ModelProto& model) {
  return Skimmer::Parse(*this, model, "model");
}

absl::Status ProtoFile::Parse(TensorProto& tensor) {
  return Skimmer::Parse(*this, tensor, "tensor");
}

absl::StatusOr<Tensor> ProtoFile::Load(const TensorProto& proto, Leeway leeway) {
  ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, DTypeFromOnnx(proto.data_type()));
  return LoadAs(proto, dtype, Shape(proto.dims().begin(), proto.dims().end()), leeway);
}

absl::StatusOr<Tensor> ProtoFile::LoadNibbles(const TensorProto& proto) {
  Shape shape(proto.dims().begin(), proto.dims().end());
  ALIQUOT_RETURN_IF_ERROR(ByteSize(DType::kUint8, shape).status());
  if (shape.empty() || shape.back() % 2 != 0) shape = {shape.elements() + 1};
  shape.back() /= 2;
  return LoadAs(proto, DType::kUint8, shape, {});
}

absl::StatusOr<Tensor> ProtoFile::LoadAs(const TensorProto& proto, DType dtype, const Shape& shape,
                                         Leeway leeway) {
  if (proto.has_segment()) return Unsupported("tensors in segments are not supported");
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  if (proto.data_location() == TensorProto::EXTERNAL) {
    return LoadExternal(proto, dtype, shape, bytes, leeway);
  }
  const auto found = extents_.find(&proto);
  if (found == extents_.end()) return FromMessage(proto, dtype, shape, bytes);

  const Extent& extent = found->second;
  if (extent.field != TensorProto::kRawDataFieldNumber && extent.field != TypedField(dtype)) {
    return Invalid("its data is not of its type, ", dtype);
  }
  ALIQUOT_RETURN_IF_ERROR(CheckLength(dtype, shape, bytes, extent.bytes));
  return pool_.Read(source_.file(), extent.offset, dtype, shape, leeway);
}

absl::StatusOr<Tensor> ProtoFile::LoadExternal(const TensorProto& proto, DType dtype,
                                               const Shape& shape, size_t bytes, Leeway leeway) {
  std::string location;
  uint64_t offset = 0;
  uint64_t length = bytes;
  for (const onnx::StringStringEntryProto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    uint64_t* number = entry.key() == "offset"   ? &offset
                       : entry.key() == "length" ? &length
                                                 : nullptr;
    if (number != nullptr && !absl::SimpleAtoi(entry.value(), number)) {
      return Invalid("its external data has the ", entry.key(), " '", entry.value(), "'");
    }
  }
  absl::StatusOr<Tensor> tensor = [&]() -> absl::StatusOr<Tensor> {
    ALIQUOT_ASSIGN_OR_RETURN(const InputFile* file, source_.External(location, bytes));
    ALIQUOT_RETURN_IF_ERROR(CheckLength(dtype, shape, bytes, length));
    return pool_.Read(*file, offset, dtype, shape, leeway);
  }();
  if (tensor.ok()) return tensor;
  return Annotate(tensor.status(), "external data '", location, "'");
}

}  // namespace aliquot::internal
