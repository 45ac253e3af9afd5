// Which names of dimensions stand for one size.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <absl/strings/ascii.h>

#include "aliquot/runtime/model.h"

namespace aliquot::internal {

// Some exporters give every free dimension the same name, which then says nothing of their sizes.
// Such a name is a word for "unknown", or shows itself by standing twice in one input's shape.
inline bool NamesOneSize(const std::string& name, const std::vector<Model::Input>& inputs) {
  constexpr std::string_view kUnknown[] = {"",    "?",       "*",   "-1",     "none",
                                           "unk", "unknown", "any", "dynamic"};
  const auto repeats_it = [&](const Model::Input& input) {
    return std::ranges::count(input.dim_names, name) > 1;
  };
  return std::ranges::count(kUnknown, absl::AsciiStrToLower(name)) == 0 &&
         std::ranges::none_of(inputs, repeats_it);
}

}  // namespace aliquot::internal
