#include "aliquot/scoped/red_zones.h"

#include "aliquot/allocator/status.h"

namespace aliquot {

absl::StatusOr<ScopeLayout> WithRedZones(const ScopeLayout& layout, size_t bytes) {
  std::vector<ScopeLayout::Field> fields = layout.fields();
  size_t end = 0;
  for (ScopeLayout::Field& field : fields) {
    field.offset = end;
    end += RoundUp(field.bytes + bytes, kAlignment);
    if (std::max(bytes, end) > kMaxTensorBytes) {
      return Invalid("with red zones, the scope is past the limit of ", kMaxTensorBytes, " bytes");
    }
  }
  return ScopeLayout({}, layout.dtype(), std::move(fields), end);
}

}  // namespace aliquot
