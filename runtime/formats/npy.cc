#include "runtime/formats/npy.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "aliquot/allocator/status.h"
#include "runtime/formats/file.h"
#include "runtime/formats/wrong_file.h"

namespace aliquot::internal {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr uint32_t kMaxHeaderBytes = 1 << 16;
constexpr std::pair<DType, const char*> kTypeCodes[] = {
    {DType::kFloat32, "f4"},   {DType::kFloat64, "f8"},     {DType::kFloat16, "f2"},
    {DType::kInt8, "i1"},      {DType::kInt16, "i2"},       {DType::kInt32, "i4"},
    {DType::kInt64, "i8"},     {DType::kUint8, "u1"},       {DType::kUint16, "u2"},
    {DType::kUint32, "u4"},    {DType::kUint64, "u8"},      {DType::kBool, "b1"},
    {DType::kComplex64, "c8"}, {DType::kComplex128, "c16"},
};

struct Header {
  DType dtype = DType::kFloat32;
  Shape shape;
  bool big_endian = false;
  bool fortran_order = false;
};

// The text after `'key':` in a Python dictionary, or nothing.
absl::string_view ValueAt(absl::string_view dictionary, const char* key) {
  const size_t colon = dictionary.find(':', dictionary.find(Text("'", key, "'")));
  if (colon == absl::string_view::npos) return {};
  return absl::StripLeadingAsciiWhitespace(dictionary.substr(colon + 1));
}

absl::StatusOr<Header> ParseHeader(std::string text) {
  std::ranges::replace(text, '"', '\'');
  Header header;

  absl::string_view code = ValueAt(text, "descr");
  if (!absl::ConsumePrefix(&code, "'")) return Unsupported("it holds no array of plain numbers");
  code = code.substr(0, code.find('\''));
  header.big_endian = absl::StartsWith(code, ">");
  const absl::string_view bare = code.substr(code.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* known =
      std::ranges::find_if(kTypeCodes, [&](const auto& type) { return bare == type.second; });
  if (known == std::end(kTypeCodes)) return Unsupported("the type '", code, "' is not supported");
  header.dtype = known->first;

  const absl::string_view order = ValueAt(text, "fortran_order");
  header.fortran_order = absl::StartsWith(order, "True");
  if (!header.fortran_order && !absl::StartsWith(order, "False")) {
    return Invalid("its header has no fortran_order");
  }

  absl::string_view dims = ValueAt(text, "shape");
  if (!absl::ConsumePrefix(&dims, "(") || !absl::StrContains(dims, ')')) {
    return Invalid("its header has no shape");
  }
  for (const absl::string_view dim :
       absl::StrSplit(dims.substr(0, dims.find(')')), ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers with an L.
    if (!absl::SimpleAtoi(absl::StripSuffix(dim, "L"), &header.shape.emplace_back())) {
      return Invalid("'", dim, "' in its shape is not a size");
    }
  }
  return header;
}

void SwapByteOrder(Tensor& tensor) {
  const bool complex = tensor.dtype() == DType::kComplex64 || tensor.dtype() == DType::kComplex128;
  const size_t width = SizeOf(tensor.dtype()) / (complex ? 2 : 1);
  for (size_t at = 0, end = tensor.bytes(); at < end; at += width) {
    std::reverse(tensor.raw() + at, tensor.raw() + at + width);
  }
}

// `stored` has its first axis varying fastest.
absl::StatusOr<Tensor> ToRowMajor(const Tensor& stored) {
  const Shape& shape = stored.shape();
  ALIQUOT_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(stored.dtype(), shape));
  const size_t width = SizeOf(stored.dtype());
  for (int64_t from = 0, count = stored.elements(); from < count; ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t dim : shape) {
      to = to * dim + rest % dim;
      rest /= dim;
    }
    std::memcpy(result.raw() + to * width, stored.raw() + from * width, width);
  }
  return result;
}

absl::StatusOr<Tensor> Read(const std::string& path) {
  ALIQUOT_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  std::string start(kMagic.size() + 2, '\0');
  if (!file.Read(0, std::as_writable_bytes(std::span(start))).ok() || !start.starts_with(kMagic)) {
    return Invalid("it is not a .npy file");
  }
  const int version = static_cast<unsigned char>(start[kMagic.size()]);
  if (version < 1 || version > 3) return Unsupported(".npy version ", version, " is not supported");

  uint32_t length = 0;
  const auto length_bytes =
      std::as_writable_bytes(std::span(&length, 1)).first(version == 1 ? 2 : 4);
  ALIQUOT_RETURN_IF_ERROR(file.Read(start.size(), length_bytes));
  if (length > kMaxHeaderBytes) {
    return Invalid("its header has ", length, " bytes, past the limit of ", kMaxHeaderBytes);
  }
  const size_t header_offset = start.size() + length_bytes.size();
  std::string text(length, '\0');
  ALIQUOT_RETURN_IF_ERROR(file.Read(header_offset, std::as_writable_bytes(std::span(text))));
  ALIQUOT_ASSIGN_OR_RETURN(const Header header, ParseHeader(std::move(text)));

  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor,
                           file.ReadTensor(header_offset + length, header.dtype, header.shape));
  if (header.big_endian) SwapByteOrder(tensor);
  if (header.fortran_order) return ToRowMajor(tensor);
  return tensor;
}

// Everything before the values, in version 1.
std::string Preamble(const char* code, const Tensor& tensor) {
  std::string text = Text("{'descr': '", SizeOf(tensor.dtype()) == 1 ? '|' : '<', code,
                          "', 'fortran_order': False, 'shape': (");
  for (const int64_t dim : tensor.shape()) text += Text(dim, ",");
  text += "), }";
  constexpr size_t kBeforeText = kMagic.size() + 4;
  constexpr size_t kDataAlignment = 64;
  text.append(kDataAlignment - 1 - (kBeforeText + text.size()) % kDataAlignment, ' ');
  text += '\n';
  return Text(kMagic, '\1', '\0', static_cast<char>(text.size() % 256),
              static_cast<char>(text.size() / 256), text);
}

}  // namespace

absl::StatusOr<Tensor> ReadNpy(const std::string& path) {
  absl::StatusOr<Tensor> tensor = Read(path);
  return tensor.ok() ? std::move(tensor) : AtFile(tensor.status(), path, FileKind::kTensor);
}

absl::Status WriteNpy(const std::string& path, const Tensor& tensor) {
  if (!tensor) return Invalid(path, ": the tensor is null");
  const auto* type =
      std::ranges::find(kTypeCodes, tensor.dtype(), &std::pair<DType, const char*>::first);
  if (type == std::end(kTypeCodes)) return Unsupported(path, ": .npy cannot hold ", tensor.dtype());

  const std::string preamble = Preamble(type->second, tensor);
  std::FILE* file = std::fopen(path.c_str(), "wbe");
  const auto write = [&](const void* data, size_t bytes) {
    return bytes == 0 || std::fwrite(data, bytes, 1, file) == 1;
  };
  bool written = false;
  if (file != nullptr) {
    written = write(preamble.data(), preamble.size()) && write(tensor.raw(), tensor.bytes());
    written = std::fclose(file) == 0 && written;
  }
  return written ? absl::OkStatus() : Invalid(path, ": cannot write it: ", std::strerror(errno));
}

}  // namespace aliquot::internal
