#include "runtime/formats/tensorflow/graph_def.h"

#include <algorithm>
#include <cstring>

#include <absl/strings/ascii.h>
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/dynamic_message.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include "aliquot/allocator/status.h"
#include "runtime/formats/file_stream.h"
#include "runtime/graph_def.pb.h"

namespace aliquot::internal {
namespace {

namespace def = graph_def;
namespace protobuf = google::protobuf;

constexpr int kMaxNesting = 64;
constexpr uint8_t kGraphDefSchema[] = {
#include "runtime/graph_def_schema.h"
};

class FirstError final : public protobuf::io::ErrorCollector {
 public:
  void AddError(int line, int column, const std::string& message) override {
    status.Update(Invalid("line ", line + 1, ", column ", column + 1, ": ", message));
  }
  absl::Status status;
};

// Protobuf's parser of text refuses a name that an enum lacks, but takes any number. So this writes
// -1, -2 and so on over the types that are newer than graph_def.proto, and returns their names.
std::vector<std::string> NumberNewerTypes(std::string& text) {
  constexpr size_t kMaxNames = 999;  // The number must be no longer than "DT_X".
  std::vector<std::string> names;
  const auto is_in_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  for (auto at = text.begin(); at != text.end();) {
    const char first = *at;
    const auto begin = at++;
    if (first == '#') {
      at = std::find(at, text.end(), '\n');
    } else if (first == '"' || first == '\'') {
      while (at != text.end() && *at != first) at += *at == '\\' && at + 1 != text.end() ? 2 : 1;
      if (at != text.end()) ++at;
    } else if (is_in_word(first)) {
      at = std::find_if_not(at, text.end(), is_in_word);
      const std::string_view word(begin, at);
      def::DataType known = def::DT_INVALID;
      if (!word.starts_with("DT_") || word.size() < 4 || names.size() == kMaxNames ||
          def::DataType_Parse(std::string(word), &known)) {
        continue;
      }
      const auto index = std::ranges::find(names, word) - names.begin();
      if (index == std::ssize(names)) names.emplace_back(word);
      std::fill(std::ranges::copy(std::to_string(-1 - index), begin).out, at, ' ');
    }
  }
  return names;
}

// Text needs reflection, which the generated messages lack, so it goes through a dynamic one.
absl::Status ParseText(protobuf::io::ZeroCopyInputStream& stream, def::GraphDef& graph) {
  FirstError error;
  protobuf::FileDescriptorSet schema;
  schema.ParseFromArray(kGraphDefSchema, sizeof kGraphDefSchema);
  protobuf::DescriptorPool pool;
  const protobuf::Descriptor* type =
      pool.BuildFile(schema.file(0))->FindMessageTypeByName("GraphDef");
  protobuf::DynamicMessageFactory factory;
  std::unique_ptr<protobuf::Message> message(factory.GetPrototype(type)->New());

  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(kMaxNesting);
  const bool parsed = parser.Parse(&stream, message.get());
  const std::string bytes = parsed ? message->SerializeAsString() : "";
  message.reset();
  if (!parsed || !graph.ParseFromString(bytes))
    error.status.Update(Invalid("it is not a text GraphDef"));
  return error.status;
}

// `newer_types` gets the names of the types -1, -2 and so on.
absl::Status Parse(const InputFile& file, bool is_text, def::GraphDef& graph,
                   std::vector<std::string>& newer_types) {
  if (file.size() > kMaxGraphDefBytes) {
    return Invalid("it has ", file.size(), " bytes, past the limit of ", kMaxGraphDefBytes);
  }
  FileStream stream(file);
  const bool parsed =
      is_text ? ParseText(*stream.get(), graph).ok() : graph.ParseFromZeroCopyStream(stream.get());
  if (parsed || !stream.status().ok()) return stream.status();
  if (!is_text) return Invalid("it is truncated, or not a binary GraphDef");
  // Only a text that needs mending is held in memory whole.
  std::string text(file.size(), '\0');
  ALIQUOT_RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(text))));
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  newer_types = NumberNewerTypes(text);
  protobuf::io::ArrayInputStream mended(text.data(), static_cast<int>(text.size()));
  return ParseText(mended, graph);
}

absl::StatusOr<DType> ReadType(def::DataType type, const std::vector<std::string>& newer_types) {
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
  std::string name = def::DataType_IsValid(type) ? def::DataType_Name(type) : Text(type);
  if (type < 0 && -1 - type < std::ssize(newer_types)) name = newer_types[-1 - type];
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
  explicit AttributeReader(std::vector<std::string> newer_types)
      : newer_types_(std::move(newer_types)) {}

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
      ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, ReadType(value.type(), newer_types_));
      return static_cast<int64_t>(dtype);
    }
    if (value.has_tensor()) return ReadTensor(value.tensor());
    const def::AttrValue::List& list = value.list();
    if (!list.i().empty()) return Ints(list.i().begin(), list.i().end());
    if (!list.f().empty()) return Floats(list.f().begin(), list.f().end());
    if (!list.type().empty()) {
      Ints dtypes;
      for (const int type : list.type()) {
        ALIQUOT_ASSIGN_OR_RETURN(const DType dtype,
                                 ReadType(static_cast<def::DataType>(type), newer_types_));
        dtypes.push_back(static_cast<int64_t>(dtype));
      }
      return dtypes;
    }
    if (list.shape().empty()) return Unsupported("this kind of value is not supported");
    Shapes shapes;
    for (const def::ShapeDef& shape : list.shape()) {
      if (shape.unknown_rank()) return Invalid("a shape in it has an unknown rank");
      shapes.push_back(ReadShape(shape));
    }
    return shapes;
  }

  absl::StatusOr<Attribute> ReadTensor(const def::TensorDef& source) {
    ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, ReadType(source.dtype(), newer_types_));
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

  const std::vector<std::string> newer_types_;
  size_t repeated_bytes_ = 0;
};

}  // namespace

absl::StatusOr<GraphDef> ReadGraphDef(const InputFile& file, bool is_text) {
  def::GraphDef graph;
  std::vector<std::string> newer_types;
  ALIQUOT_RETURN_IF_ERROR(Parse(file, is_text, graph, newer_types));
  if (graph.node().empty()) return Invalid("it has no nodes: it is empty, or not a GraphDef");
  AttributeReader reader(std::move(newer_types));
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
  return GraphDef{std::move(nodes), graph.versions().producer()};
}

}  // namespace aliquot::internal
