#include "bindings/python/check/self_overlap.h"

#include <cstring>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "bindings/python/check/checker.h"

namespace aliquot::python {
namespace {

struct PairedAxis {
  int64_t size;
  int64_t written_stride;
  int64_t input_stride;
};

// From each written element to the first element of the input that was seen for it.
using FirstInputs = absl::flat_hash_map<const std::byte*, const std::byte*>;

bool IsUniformAlong(std::span<const PairedAxis> axes, const std::byte* written,
                    const std::byte* input, size_t input_bytes, FirstInputs& firsts) {
  if (axes.empty()) {
    return std::memcmp(firsts.try_emplace(written, input).first->second, input, input_bytes) == 0;
  }
  const auto [size, written_stride, input_stride] = axes.front();
  for (int64_t i = 0; i < size; ++i) {
    if (!IsUniformAlong(axes.subspan(1), written + i * written_stride, input + i * input_stride,
                        input_bytes, firsts)) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::optional<SelfOverlap> SelfOverlap::Find(const Elements& written) {
  const std::optional<ByteOffsets> shared = written.OverlapWithItself();
  if (!shared) return std::nullopt;
  return SelfOverlap(written, *shared);
}

bool SelfOverlap::IsUniformIn(const Elements& input) const {
  if (input.bytes() <= input.type().bytes) return true;
  const std::span<const Elements::Axis> ours = written_.axes();
  const std::span<const Elements::Axis> theirs = input.axes();
  if (theirs.size() > ours.size()) return false;
  const size_t missing = ours.size() - theirs.size();
  std::vector<PairedAxis> axes;
  for (size_t i = 0; i < ours.size(); ++i) {
    const Elements::Axis other = i < missing ? Elements::Axis{1, 0} : theirs[i - missing];
    if (other.size != 1 && other.size != ours[i].size) return false;
    const int64_t stride = other.size == 1 ? 0 : other.stride;
    if (stride != 0 || ours[i].stride != 0) axes.push_back({ours[i].size, ours[i].stride, stride});
  }
  FirstInputs firsts;
  return IsUniformAlong(axes, written_.data(), input.data(), input.type().bytes, firsts);
}

void SelfOverlap::ReportIfChanged(std::string name, std::string_view op) const {
  if (!before_.FindChange(written_)) return;
  Report({"overlapping elements", written_, shared_, std::move(name),
          "are written through several of its indices, so it does not get the result that a copy "
          "would"},
         op);
}

}  // namespace aliquot::python
