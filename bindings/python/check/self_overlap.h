// Finds a write to a view in which several indices lead to one element, as `unfold`, `expand` and
// sliding windows make. It goes wrong unless all of those indices get one value.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "bindings/python/check/operand.h"

namespace aliquot::python {

class SelfOverlap {
 public:
  // Before the write. Empty, and quickly so, for a tensor whose elements are all apart.
  static std::optional<SelfOverlap> Find(const Elements& written);

  // Whether `input`, broadcast to the written tensor, has one value at all the indices of an
  // element.
  bool IsUniformIn(const Elements& input) const;

  // After the write, with the tensor's memory still there.
  void ReportIfChanged(std::string name, std::string_view op) const;

  const Elements& written() const { return written_; }

 private:
  SelfOverlap(const Elements& written, ByteOffsets shared)
      : written_(written), shared_(shared), before_(written) {}

  Elements written_;
  ByteOffsets shared_;
  Imprint before_;
};

}  // namespace aliquot::python
