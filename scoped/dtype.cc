#include "aliquot/scoped/dtype.h"

#include <ostream>

namespace aliquot {

std::string_view NameOf(DType dtype) {
  constexpr std::string_view kNames[] = {
      "",     "float32", "uint8",   "int8",   "uint16", "int16",     "int32",      "int64",   "",
      "bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"};
  return SizeOf(dtype) > 0 ? kNames[static_cast<size_t>(dtype)] : "unknown";
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << NameOf(dtype); }

}  // namespace aliquot
