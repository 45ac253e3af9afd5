// From a graph or a file to a model.
#pragma once

#include "aliquot/runtime/model.h"
#include "runtime/formats/model_file.h"

namespace aliquot::internal {

// Model::Load, with a choice of feeds and fetches. Errors name the file.
absl::StatusOr<Model> LoadModel(const std::string& path, const ImportOptions& import,
                                ModelOptions options);
// The same for Model::LoadBytes.
absl::StatusOr<Model> LoadModel(std::span<const std::byte> onnx, const ImportOptions& import,
                                ModelOptions options);

}  // namespace aliquot::internal
