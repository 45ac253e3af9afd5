// Reads the axes and the named choices of a node.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <numeric>

#include "aliquot/runtime/kernel.h"

namespace aliquot::ops {

inline Ints AllAxes(int rank) {
  Ints axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

// A shape seen as [outer, size, inner].
struct AroundAxis {
  AroundAxis(const Shape& shape, int axis)
      : outer(shape.elements(0, axis)),
        size(shape[axis]),
        inner(shape.elements(axis + 1, shape.rank())) {}

  int64_t outer;
  int64_t size;
  int64_t inner;
};

// The position of a string attribute's value in `names`.
template <typename Enum>
absl::StatusOr<Enum> Choice(const PrepareContext& node, std::string_view attribute,
                            std::initializer_list<std::string_view> names) {
  const auto& given = node.attribute<std::string>(attribute);
  const auto* found = std::find(names.begin(), names.end(), given);
  if (found == names.end()) return Invalid("'", given, "' is not a known ", attribute);
  return static_cast<Enum>(found - names.begin());
}

}  // namespace aliquot::ops
