#include "runtime/formats/onnx/proto_file.h"

#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>

#include <absl/strings/numbers.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "aliquot/allocator/status.h"
#include "runtime/formats/wrong_file.h"

namespace aliquot::internal {
namespace {

namespace io = google::protobuf::io;
using onnx::TensorProto;

// A field's tag is its number, and in the low bits how its value is encoded.
constexpr int kWireTypeBits = 3;
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

constexpr int kLargeFieldBytes = 4096;
// Tensors may share external bytes, but a small file must not stand for a huge model.
constexpr uint64_t kMaxExternalReuse = 8;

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

// With its last slash; empty for a bare name.
std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

absl::StatusOr<std::string> RealPath(const std::string& path) {
  char real[PATH_MAX];
  if (realpath(path.c_str(), real) != nullptr) return std::string(real);
  return absl::NotFoundError(Text("cannot open it: ", std::strerror(errno)));
}

// Whether `file` is in a store of the Hugging Face cache that has `folder`. Both are real paths.
// The files under CACHE/REPOSITORY/snapshots are links into CACHE/REPOSITORY/blobs, whose large
// files are links into CACHE/blobs/XX, which all repositories share.
bool IsInBlobStore(const std::filesystem::path& file, std::filesystem::path folder) {
  const std::filesystem::path store = file.parent_path();
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    const std::filesystem::path repository = folder.parent_path();
    if (folder.filename() != "snapshots") continue;
    const std::filesystem::path shared = repository.parent_path() / "blobs";
    std::error_code ignored;
    if (store == repository / "blobs" ||
        (store.parent_path() == shared && exists(shared / ".huggingface-shared-blobs", ignored))) {
      return true;
    }
  }
  return false;
}

// The real path of an external file. If the model is a link, the file may also be a link to a
// neighbour of its target, as in a cache that stores files by their hash.
absl::StatusOr<std::string> Locate(const std::string& model, const std::string& location) {
  constexpr const char* kOutside = "the path leaves the model's folder";
  if (location.empty() || location.find('\0') != std::string::npos) {
    return Invalid("that is not a file name");
  }
  if (location.starts_with('/') || ("/" + location + "/").find("/../") != std::string::npos) {
    return Invalid(kOutside);
  }
  ALIQUOT_ASSIGN_OR_RETURN(std::string real, RealPath(FolderOf(model) + location));
  ALIQUOT_ASSIGN_OR_RETURN(std::string folder, RealPath(FolderOf(model) + "."));
  ALIQUOT_ASSIGN_OR_RETURN(const std::string real_model, RealPath(model));
  if (!folder.ends_with('/')) folder += '/';
  if (real.starts_with(folder) || FolderOf(real) == FolderOf(real_model)) return real;
  if (IsInBlobStore(real, folder)) return real;
  return Invalid(kOutside);
}

}  // namespace

// Walks down the large fields that lead to a tensor's values, and has protobuf parse the rest.
class ProtoFile::Skimmer {
 public:
  template <typename Message>
  static absl::Status Parse(ProtoFile& owner, Message& message, const char* what) {
    const uint64_t size = owner.file_.size();
    if (size >= INT_MAX) {
      return Invalid("it has ", size, " bytes, past protobuf's limit of 2 GiB: use external data");
    }
    Skimmer skimmer(owner);
    if (size > 0 && skimmer.Skim(message, static_cast<int>(size))) return absl::OkStatus();
    return Invalid("it is not an ONNX ", what, ", or it is truncated");
  }

 private:
  explicit Skimmer(ProtoFile& owner)
      : extents_(owner.extents_), stream_(owner.file_.descriptor()), in_(&stream_) {}

  // Reads the next `bytes` into `message`.
  template <typename Message>
  bool Skim(Message& message, int bytes) {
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
    if (field != onnx::NodeProto::kAttributeFieldNumber) return std::nullopt;
    return Skim(*node.add_attribute(), bytes);
  }
  std::optional<bool> Take(onnx::AttributeProto& attribute, int field, int bytes) {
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
  io::FileInputStream stream_;
  io::CodedInputStream in_;
  std::string field_;
};

absl::StatusOr<DType> DTypeFromOnnx(int64_t number) {
  if (std::in_range<uint8_t>(number) && SizeOf(static_cast<DType>(number)) > 0) {
    return static_cast<DType>(number);
  }
  if (number == TensorProto::UNDEFINED) return Invalid("it has no element type");
  if (number == TensorProto::STRING) return Unsupported("strings are not supported");
  return Unsupported("ONNX's element type ", number, " is not supported");
}

absl::StatusOr<ProtoFile> ProtoFile::Open(const std::string& path) {
  ALIQUOT_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  return ProtoFile(path, std::move(file));
}

absl::Status ProtoFile::Parse(onnx::ModelProto& model) {
  return Skimmer::Parse(*this, model, "model");
}

absl::Status ProtoFile::Parse(TensorProto& tensor) {
  return Skimmer::Parse(*this, tensor, "tensor");
}

absl::StatusOr<Tensor> ProtoFile::Load(const TensorProto& proto, bool* transposed) {
  if (proto.has_segment()) return Unsupported("tensors in segments are not supported");
  ALIQUOT_ASSIGN_OR_RETURN(const DType dtype, DTypeFromOnnx(proto.data_type()));
  const Shape shape(proto.dims().begin(), proto.dims().end());
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  if (proto.data_location() == TensorProto::EXTERNAL) {
    return LoadExternal(proto, dtype, shape, bytes, transposed);
  }
  const auto found = extents_.find(&proto);
  if (found == extents_.end()) return FromMessage(proto, dtype, shape, bytes);

  const Extent& extent = found->second;
  if (extent.field != TensorProto::kRawDataFieldNumber && extent.field != TypedField(dtype)) {
    return Invalid("its data is not of its type, ", dtype);
  }
  ALIQUOT_RETURN_IF_ERROR(CheckLength(dtype, shape, bytes, extent.bytes));
  return pool_.Read(file_, extent.offset, dtype, shape, transposed);
}

std::vector<std::string> ProtoFile::ExternalFiles() const {
  return {external_paths_.begin(), external_paths_.end()};
}

absl::StatusOr<Tensor> ProtoFile::LoadExternal(const TensorProto& proto, DType dtype,
                                               const Shape& shape, size_t bytes, bool* transposed) {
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
    ALIQUOT_ASSIGN_OR_RETURN(const std::string real, Locate(path_, location));
    ALIQUOT_RETURN_IF_ERROR(CheckLength(dtype, shape, bytes, length));
    ALIQUOT_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(real));
    if (!external_bytes_read_.contains(real)) {
      if (const auto stand_in = DescribeStandIn(real)) return Invalid(*stand_in);
    }
    uint64_t& read_so_far = external_bytes_read_[real];
    if (read_so_far / kMaxExternalReuse > file.size()) {
      return Invalid("tensors take more than ", kMaxExternalReuse, " times the file's size");
    }
    read_so_far += bytes;
    external_paths_.insert(FolderOf(path_) + location);
    return pool_.Read(file, offset, dtype, shape, transposed);
  }();
  if (tensor.ok()) return tensor;
  return Annotate(tensor.status(), "external data '", location, "'");
}

}  // namespace aliquot::internal
