#include "runtime/formats/wrong_file.h"

#include <algorithm>
#include <filesystem>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "aliquot/allocator/status.h"
#include "runtime/formats/file.h"

namespace aliquot::internal {
namespace {

struct FileSignature {
  std::string_view magic;
  size_t offset;
  const char* description;
};

constexpr const char* kSavedModel =
    "a TensorFlow SavedModel: freeze it into a GraphDef, or convert it to ONNX";
constexpr const char* kWebPage = "a web page: download the raw file";

constexpr FileSignature kStandIns[] = {
    {"version https://git-lfs", 0, "a Git LFS pointer, not the file itself: run `git lfs pull`"},
    {"/annex/objects/", 0, "a git-annex pointer, not the file itself: run `git annex get`"},
    {"<!DOCTYPE html", 0, kWebPage},
    {"<!doctype html", 0, kWebPage},
    {"<html", 0, kWebPage},
};

constexpr FileSignature kOtherFormats[] = {
    {"saved_model_schema_version", 0, kSavedModel},
    {"\x89HDF", 0, "an HDF5 file, as Keras saves: convert it to ONNX"},
    {"TFL3", 4, "a TensorFlow Lite model: convert it to ONNX"},
    {"ORTM", 4, "in ONNX Runtime's own format: use the .onnx file that it was made from"},
    {"GGUF", 0, "a GGUF file: export the model to ONNX"},
    {std::string_view("\0\0\0\0{\"", 6), 4, "a safetensors file, which holds weights but no graph"},
    {"\x1f\x8b", 0, "compressed with gzip: unpack it"},
    {"\xfd\x37zXZ", 0, "compressed with xz: unpack it"},
    {"ustar", 257, "a tar archive: unpack it"},
    {"\x80\x02", 0, "a Python pickle, as older PyTorch saves"},
    {"\x80\x04", 0, "a Python pickle"},
    {"\x80\x05", 0, "a Python pickle"},
    {"\x89PNG", 0, "a PNG image"},
    {"\xff\xd8\xff", 0, "a JPEG image"},
};

// Empty if the file cannot be read.
std::string FirstBytes(const InputFile& file) {
  constexpr uint64_t kEnough = 512;
  std::string head(std::min(file.size(), kEnough), '\0');
  return file.Read(0, std::as_writable_bytes(std::span(head))).ok() ? head : "";
}

std::string FirstBytes(const std::string& path) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  return file.ok() ? FirstBytes(*file) : "";
}

const char* MatchSignature(std::span<const FileSignature> signatures, std::string_view head) {
  for (const auto& [magic, offset, description] : signatures) {
    if (head.size() > offset && head.substr(offset).starts_with(magic)) return description;
  }
  return nullptr;
}

const char* MatchStandIn(const std::string& head) {
  return MatchSignature(kStandIns, std::string(absl::StripLeadingAsciiWhitespace(head)));
}

// The name of a zip archive's first member is near its start.
const char* DescribeArchive(const std::string& head) {
  if (absl::StrContains(head, ".npy")) {
    return "a .npz archive of arrays: save the one that is meant with numpy.save";
  }
  if (absl::StrContains(head, "/data")) return "a PyTorch archive: export the model to ONNX";
  if (absl::StrContains(head, "metadata.json")) return "a Keras archive: convert it to ONNX";
  return "a zip archive: unpack it";
}

// Null if it is nothing that is known here.
const char* DescribeOtherFile(const std::string& head, FileKind expected) {
  if (const char* stand_in = MatchStandIn(head)) return stand_in;
  if (head.starts_with("PK\3\4")) return DescribeArchive(head);
  if (head.starts_with("\x93NUMPY")) {
    return expected != FileKind::kTensor ? "a .npy array, not a model" : nullptr;
  }
  // Both of these begin with a version, which is 1 for a SavedModel. A GraphDef begins with a node.
  if (expected == FileKind::kGraphDef && head.starts_with('\x08')) {
    if (head.starts_with("\x08\x01\x12")) return kSavedModel;
    return "no GraphDef. If it is an ONNX model, give it a name that ends in .onnx";
  }
  if (expected == FileKind::kOnnxModel && head.starts_with("node {")) {
    return "a text GraphDef: give it a name that ends in .pbtxt";
  }
  return MatchSignature(kOtherFormats, head);
}

}  // namespace

std::optional<std::string> DescribeStandIn(const std::string& path) {
  const char* description = MatchStandIn(FirstBytes(path));
  return description != nullptr ? std::optional(Text("it is ", description)) : std::nullopt;
}

absl::Status AtFile(const absl::Status& failure, const std::string& path, FileKind expected) {
  const auto holds = [&](const char* name) {
    std::error_code ignored;
    return exists(std::filesystem::path(path) / name, ignored);
  };
  const char* other = holds("saved_model.pb") || holds("saved_model.pbtxt")
                          ? kSavedModel
                          : DescribeOtherFile(FirstBytes(path), expected);
  return other != nullptr ? Invalid(path, ": it is ", other) : Annotate(failure, path);
}

absl::Status AtBytes(const absl::Status& failure, const InputFile& bytes) {
  const char* other = DescribeOtherFile(FirstBytes(bytes), FileKind::kOnnxModel);
  return Annotate(other != nullptr ? Invalid("it is ", other) : failure, "the model");
}

}  // namespace aliquot::internal
