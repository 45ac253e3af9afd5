// For lowerings: how to pass over what a node states needlessly, and to name what is not built.
#pragma once

#include <initializer_list>

#include "aliquot/allocator/status.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {

// Removes each of these attributes if it has that value. With another it stays, and is refused.
inline void DropDefaults(Rewriter& at, const Attributes& defaults) {
  Attributes& attributes = at.node().attributes;
  for (const auto& [name, value] : defaults) {
    const Attribute* given = attributes.Find(name);
    if (given != nullptr && Attributes{{name, *given}} == Attributes{{name, value}}) {
      attributes.Erase(name);
    }
  }
}

// Fails if the node has any of the inputs from `first` on, which its schema calls `names`.
inline absl::Status RefuseInputs(const Rewriter& at, size_t first,
                                 std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (at.input(first++) != kNoValue)
      return Unsupported("the input '", name, "' is not supported");
  }
  return absl::OkStatus();
}

}  // namespace aliquot::ops
