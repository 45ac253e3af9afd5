#include "runtime/weights/weight_window.h"

#include <sys/mman.h>

#include <algorithm>

#include "aliquot/runtime/kernel.h"
#include "allocator/system/pages.h"
#include "runtime/weights/constants.h"

namespace aliquot::internal {
namespace {

constexpr int kPopulateForReading = 22;  // Of Linux 5.14. Before that, pages come by faults.
constexpr size_t kPagesAhead = 4;

size_t PagesThatMayHold(size_t bytes) {
  return RoundUp(bytes, kHugePageBytes) / kHugePageBytes + 1;
}

}  // namespace

size_t WeightWindow::LeastBytes(const Graph& graph) {
  size_t least = 0;
  for (const Node& node : graph.nodes) {
    for (const auto& body : node.bodies) least = std::max(least, LeastBytes(*body));
    const OpDef& op = *FindOp(node.op);
    size_t bytes = 0;  // A node's weights lie side by side, but for the small ones.
    for (int i = 0; i < std::ssize(node.inputs) && node.bodies.empty(); ++i) {
      if (node.inputs[i] == kNoValue) continue;
      const Tensor& weights = graph.values[node.inputs[i]].constant;
      if (IsSmallConstant(weights)) continue;
      const bool is_parted = std::ranges::count(op.parted_inputs, i) > 0;
      bytes += is_parted ? std::min(weights.bytes(), kHugePageBytes) : weights.bytes();
    }
    least = std::max(least, (PagesThatMayHold(bytes) + 1) * kHugePageBytes);
  }
  return least;
}

WeightWindow::WeightWindow(Bytes mapping, size_t bytes)
    : begin_(reinterpret_cast<uintptr_t>(mapping.data())),
      end_(begin_ + mapping.size()),
      capacity_(bytes / kHugePageBytes) {
  Advise(begin_, end_, MADV_HUGEPAGE);
}

size_t WeightWindow::part_bytes() const {
  return std::max<size_t>(capacity_ / 3, 1) * kHugePageBytes;
}

void WeightWindow::Advise(uintptr_t begin, uintptr_t end, int advice) const {
  begin = std::max(begin, begin_);
  end = std::min(end, end_);
  // NOLINTNEXTLINE(*-int-to-ptr)
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

void WeightWindow::Enter(Bytes bytes, bool fetches) {
  const auto first = reinterpret_cast<uintptr_t>(bytes.data());
  if (first < begin_ || first >= end_) return;
  for (uintptr_t page = first - first % kHugePageBytes; page < first + bytes.size();
       page += kHugePageBytes) {
    {
      const Lock lock(mutex_);
      const bool was_resident = std::erase(resident_, page) > 0;
      resident_.push_back(page);
      if (was_resident) continue;
      if (resident_.size() > capacity_) {
        Advise(resident_.front(), resident_.front() + kHugePageBytes, MADV_DONTNEED);
        resident_.erase(resident_.begin());
      }
    }
    if (!fetches) continue;
    // The file has the weights in the order in which a step reads them.
    const uintptr_t ahead = page + kPagesAhead * kHugePageBytes;
    Advise(ahead, ahead + kHugePageBytes, MADV_WILLNEED);
    Advise(page, page + kHugePageBytes, kPopulateForReading);
  }
}

void WeightWindow::Clear() {
  const Lock lock(mutex_);
  Advise(begin_, end_, MADV_DONTNEED);
  resident_.clear();
}

}  // namespace aliquot::internal
