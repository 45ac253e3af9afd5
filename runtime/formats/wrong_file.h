// Tells what a file is, once it has turned out not to be what was expected.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/status/status.h>

#include "runtime/formats/file.h"

namespace aliquot::internal {

enum class FileKind : uint8_t { kOnnxModel, kGraphDef, kTensor };

// Says so if the file only stands in for one that was never downloaded, as a Git LFS pointer does.
std::optional<std::string> DescribeStandIn(const std::string& path);

// `failure` with the path in front. If the file is something well known other than `expected`, the
// message says what it is, and what to do about it, instead.
absl::Status AtFile(const absl::Status& failure, const std::string& path, FileKind expected);
// The same for what should be an ONNX model in memory.
absl::Status AtBytes(const absl::Status& failure, const InputFile& bytes);

}  // namespace aliquot::internal
