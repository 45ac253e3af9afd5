#include "bindings/python/check/unwritten.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "allocator/guard/fill.h"
#include "bindings/python/check/checker.h"

namespace aliquot::python {
namespace {

using internal::Fill;

constexpr size_t kScanStride = 256;

// The quick test of kScanStride bytes, from an even address: could an element here be a fill?
bool MayHoldFill(const std::byte* data, bool bools) {
  using Words [[gnu::vector_size(16)]] = int16_t;
  Words found{};
  for (size_t i = 0; i < kScanStride; i += sizeof found) {
    Words words;
    std::memcpy(&words, data + i, sizeof words);
    found |= bools ? words & int16_t{~0x0101}
                   : (words == static_cast<int16_t>(Fill::kFresh)) |
                         (words == static_cast<int16_t>(Fill::kReleased));
  }
  uint64_t halves[2];
  std::memcpy(halves, &found, sizeof halves);
  return (halves[0] | halves[1]) != 0;
}

bool HoldsFill(Fill fill, const std::byte* element, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    if (element[i] != FillByte(fill, reinterpret_cast<uintptr_t>(element + i))) return false;
  }
  return true;
}

bool IsNarrowInteger(const ElementType& type) {
  return type.kind == ElementType::Kind::kInteger && type.bytes < 8;
}

// How many elements in a row must hold a fill. Among random integers, such a run comes by chance in
// one tensor of some ten thousand.
size_t TellingRun(const Elements& tensor) {
  if (!IsNarrowInteger(tensor.type())) return 1;
  constexpr size_t kBitsOfCertainty = 14;
  const size_t bits = std::bit_width(tensor.bytes() / tensor.type().bytes - 1) + kBitsOfCertainty;
  return (bits - 1) / (8 * tensor.type().bytes) + 1;
}

std::optional<BadElements> ScanForFill(const Elements& tensor) {
  const size_t element = tensor.type().bytes;
  const bool bools = tensor.type().kind == ElementType::Kind::kBool;
  const size_t telling = TellingRun(tensor);
  std::optional<ByteOffsets> found;
  bool fresh = false;
  size_t in_a_row = 0;
  ptrdiff_t row_begin = 0;
  tensor.ForEachRun([&](const std::byte* at, size_t bytes) {
    for (const std::byte* const end = at + bytes; at < end;) {
      const bool odd = reinterpret_cast<uintptr_t>(at) % 2 != 0;
      const size_t count = odd ? element : std::min<size_t>(end - at, kScanStride);
      const std::byte* const next = at + count;
      if (count == kScanStride && !MayHoldFill(at, bools)) {
        in_a_row = 0;
        at = next;
      }
      for (; at < next; at += element) {
        const bool is_fresh = HoldsFill(Fill::kFresh, at, element);
        if (!is_fresh && !HoldsFill(Fill::kReleased, at, element)) {
          in_a_row = 0;
          continue;
        }
        if (in_a_row++ == 0) row_begin = at - tensor.data();
        if (in_a_row < telling) continue;
        Widen(found, {row_begin, at + element - tensor.data()});
        fresh |= is_fresh;
      }
    }
  });
  if (!found) return std::nullopt;
  return BadElements{*found, !fresh};
}

std::optional<internal::GuardInspector::Found> BlockOf(const Elements& tensor) {
  const internal::GuardInspector* guard = Guard();
  if (guard == nullptr || tensor.bytes() == 0) return std::nullopt;
  return guard->Find(tensor.data());
}

void MarkBlock(const Elements& tensor, Contents contents) {
  if (const internal::GuardInspector* guard = Guard()) guard->Mark(tensor.data(), contents);
}

}  // namespace

Contents ContentsOf(const Elements& tensor) {
  const auto block = BlockOf(tensor);
  return block ? block->contents : Contents::kWritten;
}

void SetContents(const Elements& tensor, Contents contents, bool is_new) {
  const auto block = BlockOf(tensor);
  if (!block) return;
  const bool whole = is_new || (tensor.dense() && tensor.bytes() == block->bytes);
  if (whole || contents > block->contents) MarkBlock(tensor, contents);
}

void RaiseContents(const Elements& tensor, Contents contents) {
  if (contents != Contents::kWritten && contents > ContentsOf(tensor)) MarkBlock(tensor, contents);
}

std::optional<BadElements> FindBadElements(const Elements& tensor) {
  const auto block = BlockOf(tensor);
  if (!block || block->contents == Contents::kWritten) return std::nullopt;
  if (block->contents == Contents::kFreed) {
    return BadElements{{tensor.begin() - tensor.data(), tensor.end() - tensor.data()}, true};
  }
  if (block->contents == Contents::kUnknown && IsNarrowInteger(tensor.type())) return std::nullopt;
  // Strides that were made up may lead anywhere.
  if (tensor.begin() < block->data || tensor.end() > block->data + block->bytes) {
    return std::nullopt;
  }
  const std::optional<BadElements> bad = ScanForFill(tensor);
  if (!bad) SetContents(tensor, Contents::kWritten, /*is_new=*/false);
  return bad;
}

void ReportBadRead(const Elements& tensor, BadElements bad, std::string name, std::string_view op) {
  Report({bad.freed ? "read after free" : "read of unwritten memory", tensor, bad.bytes,
          std::move(name), bad.freed ? "were freed" : "were never written"},
         op);
}

void CarryFill(const Elements& from, const Elements& to) {
  const size_t source = from.type().bytes;
  const size_t target = to.type().bytes;
  if (!from.dense() || !to.dense() || from.bytes() / source != to.bytes() / target) return;
  const std::optional<BadElements> bad = FindBadElements(from);
  if (!bad) return;
  // Only an unbroken run that cannot be chance, so that no defined result changes.
  const auto [begin, end] = bad->bytes;
  const auto bytes = static_cast<size_t>(end - begin);
  const Fill fill = bad->freed ? Fill::kReleased : Fill::kFresh;
  if (IsNarrowInteger(from.type()) && bytes < 8) return;
  if (!HoldsFill(fill, from.data() + begin, bytes)) return;
  if (bytes != from.bytes() && !(from.in_order() && to.in_order())) return;
  internal::Paint(fill, const_cast<std::byte*>(to.data()) + begin / source * target,
                  bytes / source * target);
  RaiseContents(to, Contents::kUnwritten);
}

}  // namespace aliquot::python
