// A scope in one call, for languages that want its fields and its joined view at once.
#pragma once

#include <vector>

#include "aliquot/allocator/status.h"
#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot::internal {

struct WholeScope {
  std::vector<Tensor> fields;
  Tensor joined;  // Flat.
};

inline absl::StatusOr<WholeScope> MakeWholeScope(DType dtype, const std::vector<Shape>& shapes,
                                                 bool padded, Allocator& allocator) {
  ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout, padded ? ScopeLayout::Padded(dtype, shapes)
                                                            : ScopeLayout::Unpadded(dtype, shapes));
  ScopedAllocatorContainer container(allocator);
  ALIQUOT_RETURN_IF_ERROR(container.AddScope(0, layout));
  WholeScope scope;
  for (int64_t field = 1; field <= std::ssize(shapes); ++field) {
    ALIQUOT_ASSIGN_OR_RETURN(scope.fields.emplace_back(), container.AllocateField(field));
  }
  ALIQUOT_ASSIGN_OR_RETURN(scope.joined, container.Concat(0, scope.fields));
  return scope;
}

}  // namespace aliquot::internal
