#include "runtime/formats/tensorflow/graph_def.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/text_format.h>

#include "aliquot/allocator/status.h"
#include "runtime/graph_def.pb.h"

namespace aliquot::internal {
namespace {

namespace def = graph_def;
namespace protobuf = google::protobuf;

constexpr int kMaxNesting = 64;

class FirstError final : public protobuf::io::ErrorCollector {
 public:
  void AddError(int line, int column, const std::string& message) override {
    status.Update(Invalid("line ", line + 1, ", column ", column + 1, ": ", message));
  }
  absl::Status status;
};

absl::Status Parse(const std::string& path, def::GraphDef& graph) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return absl::NotFoundError(std::strerror(errno));
  protobuf::io::FileInputStream stream(file);
  stream.SetCloseOnDelete(true);
  struct stat info = {};
  if (fstat(file, &info) != 0 || !S_ISREG(info.st_mode)) return Invalid("it is not a regular file");
  if (std::cmp_greater(info.st_size, kMaxGraphDefBytes)) {
    return Invalid("it has ", info.st_size, " bytes, past the limit of ", kMaxGraphDefBytes);
  }
  if (!path.ends_with(".pbtxt")) {
    if (graph.ParseFromZeroCopyStream(&stream)) return absl::OkStatus();
    return Invalid("it is truncated, or not a binary GraphDef");
  }
  FirstError error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(kMaxNesting);
  if (!parser.Parse(&stream, &graph)) error.status.Update(Invalid("it is not a text GraphDef"));
  return error.status;
}

absl::StatusOr<DType> ReadType(def::DataType type) {
  constexpr std::pair<def::DataType, DType> kTypes[] = {{def::DT_FLOAT, DType::kFloat32},
                                                        {def::DT_DOUBLE, DType::kFloat64},
                                                        {def::DT_INT32, DType::kInt32},
                                                        {def::DT_INT64, DType::kInt64},
                                                        {def::DT_BOOL, DType::kBool},
                                                        {def::DT_UINT8, DType::kUint8},
                                                        {def::DT_INT8, DType::kInt8},
                                                        {def::DT_UINT16, DType::kUint16},
                                                        {def::DT_INT16, DType::kInt16},
                                                        {def::DT_UINT32, DType::kUint32},
                                                        {def::DT_UINT64, DType::kUint64},
                                                        {def::DT_HALF, DType::kFloat16},
                                                        {def::DT_BFLOAT16, DType::kBfloat16},
                                                        {def::DT_COMPLEX64, DType::kComplex64},
                                                        {def::DT_COMPLEX128, DType::kComplex128}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  const std::string name = def::DataType_IsValid(type) ? def::DataType_Name(type) : Text(type);
  return Unsupported("the type ", name, " is not supported");
}

Shape ReadShape(const def::ShapeDef& shape) {
  Shape dims;
  for (const def::ShapeDef::Dim& dim : shape.dim()) dims.push_back(dim.size());
  return dims;
}

template <typename Stored, typename Listed>
std::string BytesOf(const protobuf::RepeatedField<Listed>& values) {
  std::string bytes(values.size() * sizeof(Stored), '\0');
  for (int i = 0; i < values.size(); ++i) {
    const auto value = static_cast<Stored>(values[i]);
    std::memcpy(bytes.data() + i * sizeof value, &value, sizeof value);
  }
  return bytes;
}

// The values that a tensor lists one by one, as they lie in memory.
std::string ListedBytes(const def::TensorDef& tensor, DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return BytesOf<float>(tensor.float_val());
    case DType::kFloat64:
      return BytesOf<double>(tensor.double_val());
    case DType::kComplex64:
      return BytesOf<float>(tensor.scomplex_val());
    case DType::kComplex128:
      return BytesOf<double>(tensor.dcomplex_val());
    case DType::kInt8:
    case DType::kUint8:
      return BytesOf<uint8_t>(tensor.int_val());
    case DType::kInt16:
    case DType::kUint16:
      return BytesOf<uint16_t>(tensor.int_val());
    case DType::kFloat16:
    case DType::kBfloat16:
      return BytesOf<uint16_t>(tensor.half_val());
    case DType::kInt32:
      return BytesOf<int32_t>(tensor.int_val());
    case DType::kUint32:
      return BytesOf<uint32_t>(tensor.uint32_val());
    case DType::kInt64:
      return BytesOf<int64_t>(tensor.int64_val());
    case DType::kUint64:
      return BytesOf<uint64_t>(tensor.uint64_val());
    case DType::kBool:
      return BytesOf<bool>(tensor.bool_val());
  }
  return "";
}

class AttributeReader {
 public:
  absl::Status Read(const def::NodeDef::Attr& attr, Attributes& attributes) {
    const std::string& name = attr.key();
    if (name.starts_with('_') && name != "_scoped_allocator" && name != "_forward_input") {
      return absl::OkStatus();
    }
    if (attr.value().has_list() && attr.value().list().ByteSizeLong() == 0) return absl::OkStatus();
    absl::StatusOr<Attribute> value = ReadValue(attr.value());
    if (!value.ok()) return Annotate(value.status(), "the attribute '", name, "'");
    attributes.Set(name, *std::move(value));
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Attribute> ReadValue(const def::AttrValue& value) {
    if (value.has_s()) return value.s();
    if (value.has_i()) return value.i();
    if (value.has_f()) return value.f();
    if (value.has_b()) return int64_t{value.b()};
    if (value.has_shape()) {
      return value.shape().unknown_rank() ? Shapes() : Shapes{ReadShape(value.shape())};
    }
    if (value.has_type()) {
      ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, ReadType(value.type()));
      return static_cast<int64_t>(dtype);
    }
    if (value.has_tensor()) return ReadTensor(value.tensor());
    const def::AttrValue::List& list = value.list();
    if (!list.i().empty()) return Ints(list.i().begin(), list.i().end());
    if (!list.f().empty()) return Floats(list.f().begin(), list.f().end());
    if (list.shape().empty()) return Unsupported("this kind of value is not supported");
    Shapes shapes;
    for (const def::ShapeDef& shape : list.shape()) {
      if (shape.unknown_rank()) return Invalid("a shape in it has an unknown rank");
      shapes.push_back(ReadShape(shape));
    }
    return shapes;
  }

  absl::StatusOr<Attribute> ReadTensor(const def::TensorDef& source) {
    ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, ReadType(source.dtype()));
    const Shape shape = ReadShape(source.tensor_shape());
    ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
    const bool packed = !source.tensor_content().empty();
    const std::string listed = packed ? "" : ListedBytes(source, dtype);
    const std::string& given = packed ? source.tensor_content() : listed;
    const size_t size = SizeOf(dtype);
    if (packed ? given.size() != bytes : given.size() > bytes || given.size() % size != 0) {
      return Invalid("it holds ", given.size(), " bytes, where ", dtype, shape, " has ", bytes);
    }
    if (repeated_bytes_ + bytes - given.size() > kMaxRepeatedBytes) {
      return Invalid("with ", dtype, shape, ", constants that repeat a value pass the limit of ",
                     kMaxRepeatedBytes, " bytes");
    }
    repeated_bytes_ += bytes - given.size();
    ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
    if (bytes == 0) return tensor;
    std::byte* data = tensor.raw();
    std::memset(data, 0, size);
    std::memcpy(data, given.data(), given.size());
    // The last value, or zero, fills the rest: in runs that double.
    const size_t last = std::max(given.size(), size) - size;
    for (size_t run = size; last + run < bytes; run *= 2) {
      std::memcpy(data + last + run, data + last, std::min(run, bytes - last - run));
    }
    if (dtype == DType::kBool) {
      for (size_t i = 0; i < bytes; ++i) data[i] = std::byte{data[i] != std::byte{0}};
    }
    return tensor;
  }

  size_t repeated_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<NodeDef>> ReadGraphDef(const std::string& path) {
  def::GraphDef graph;
  ALIQUOT_RETURN_IF_ERROR(Parse(path, graph));
  if (graph.node().empty()) return Invalid("it has no nodes: it is empty, or not a GraphDef");
  AttributeReader reader;
  std::vector<NodeDef> nodes;
  nodes.reserve(graph.node_size());
  for (def::NodeDef& source : *graph.mutable_node()) {
    NodeDef& node = nodes.emplace_back();
    node.name = source.name();
    node.op = source.op();
    node.inputs.assign(source.input().begin(), source.input().end());
    // In order of name, each is appended to the attributes and none inserted.
    std::vector<const def::NodeDef::Attr*> attrs;
    for (const def::NodeDef::Attr& attr : source.attr()) attrs.push_back(&attr);
    std::ranges::stable_sort(attrs, {}, &def::NodeDef::Attr::key);
    for (const auto* attr : attrs) node.fault.Update(reader.Read(*attr, node.attributes));
    source = def::NodeDef();  // So that the weights are never all held twice.
  }
  return nodes;
}

}  // namespace aliquot::internal
