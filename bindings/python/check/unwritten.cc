#include "bindings/python/check/unwritten.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "allocator/guard/fill.h"
#include "bindings/python/check/checker.h"

namespace aliquot::python {
namespace {

using internal::Fill;

constexpr size_t kScanStride = 256;

// The quick test of kScanStride bytes: could an element here be a fill? Single bytes may have been
// copied to an odd distance.
bool MayHoldFill(const std::byte* data, const ElementType& type) {
  using Words [[gnu::vector_size(16)]] = uint16_t;
  const auto any = [data](auto test) {
    Words found{};
    for (size_t i = 0; i < kScanStride; i += sizeof found) {
      Words words;
      std::memcpy(&words, data + i, sizeof words);
      found |= test(words);
    }
    const auto halves = std::bit_cast<std::array<uint64_t, 2>>(found);
    return (halves[0] | halves[1]) != 0;
  };
  const auto is_fill = [](Words words) {
    return std::bit_cast<Words>((words == static_cast<uint16_t>(Fill::kFresh)) |
                                (words == static_cast<uint16_t>(Fill::kReleased)));
  };
  if (type.kind == ElementType::Kind::kBool) return any([](Words words) { return words & 0xfefe; });
  if (type.bytes > 1) return any(is_fill);
  return any([&](Words words) { return is_fill(words) | is_fill(words << 8 | words >> 8); });
}

// Whether they repeat the fill's two bytes, starting with either if they may be `shifted`.
bool HoldsFill(Fill fill, const std::byte* data, size_t bytes, bool shifted) {
  const size_t first = shifted && data[0] == FillByte(fill, 1) ? 1 : 0;
  for (size_t i = 0; i < bytes; ++i) {
    if (data[i] != FillByte(fill, first + i)) return false;
  }
  return true;
}

bool IsNarrowInteger(const ElementType& type) {
  return type.kind == ElementType::Kind::kInteger && type.bytes < 8;
}

// How many elements in a row must hold a fill.
struct TellingRun {
  size_t anywhere = 1;
  size_t at_the_end = 1;  // Where a kernel that drops its tail leaves one.
};

// Among random integers, such a run comes by chance in one process of some thousand: the more
// tensors of bytes or words have been scanned, the longer it is.
TellingRun TellingRunFor(const Elements& tensor, Contents contents) {
  if (!IsNarrowInteger(tensor.type())) return {};
  if (contents == Contents::kUnknown) return {2, 2};
  constexpr size_t kBitsOfCertainty = 13;
  static std::atomic<size_t> scans = 0;
  const size_t element = tensor.type().bytes;
  const size_t bits = kBitsOfCertainty + (element < 4 ? std::bit_width(++scans) : 1);
  const auto run = [&](size_t wanted) { return (wanted - 1) / (8 * element) + 1; };
  return {run(bits + std::bit_width(tensor.bytes() / element - 1)), run(bits)};
}

std::optional<BadElements> ScanForFill(const Elements& tensor, TellingRun telling) {
  const size_t element = tensor.type().bytes;
  const bool of_bytes = element == 1;
  std::optional<ByteOffsets> found;
  bool fresh = false;
  size_t in_a_row = 0;
  ptrdiff_t row_begin = 0;
  std::byte previous{};
  tensor.ForEachRun([&](const std::byte* at, size_t bytes) {
    for (const std::byte* const end = at + bytes; at < end;) {
      const size_t count = std::min<size_t>(end - at, kScanStride);
      const std::byte* const next = at + count;
      if (count == kScanStride && !MayHoldFill(at, tensor.type())) {
        in_a_row = 0;
        at = next;
      }
      for (; at < next; at += element) {
        const bool is_fresh = HoldsFill(Fill::kFresh, at, element, of_bytes);
        if (!is_fresh && !HoldsFill(Fill::kReleased, at, element, of_bytes)) {
          in_a_row = 0;
          continue;
        }
        // A row of 127 is no fill.
        if (of_bytes && std::exchange(previous, *at) == *at) in_a_row = 0;
        if (in_a_row++ == 0) row_begin = at - tensor.data();
        if (in_a_row < (at + element == tensor.end() ? telling.at_the_end : telling.anywhere))
          continue;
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

bool IsFill(const std::byte* element, const ElementType& type) {
  return type.bytes > 1 && (HoldsFill(Fill::kFresh, element, type.bytes, false) ||
                            HoldsFill(Fill::kReleased, element, type.bytes, false));
}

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

void RestoreFreshFill(std::span<const std::byte> bytes) {
  const internal::GuardInspector* guard = Guard();
  if (guard == nullptr || bytes.empty() || !guard->Find(bytes.data())) return;
  const Fill fill = guard->fresh_fill();
  const auto tail = bytes.last(std::min<size_t>(bytes.size(), 16));
  if (internal::FindDamage(fill, tail.data(), tail.size())) {
    internal::Paint(fill, const_cast<std::byte*>(bytes.data()), bytes.size());
  }
}

std::optional<BadElements> FindBadElements(const Elements& tensor) {
  const auto block = BlockOf(tensor);
  if (!block || block->contents == Contents::kWritten) return std::nullopt;
  if (block->contents == Contents::kFreed) {
    return BadElements{{tensor.begin() - tensor.data(), tensor.end() - tensor.data()}, true};
  }
  if (block->contents == Contents::kUnknown && IsNarrowInteger(tensor.type()) &&
      tensor.type().bytes < 4)
    return std::nullopt;
  // Strides that were made up may lead anywhere.
  if (tensor.begin() < block->data || tensor.end() > block->data + block->bytes) {
    return std::nullopt;
  }
  const std::optional<BadElements> bad =
      ScanForFill(tensor, TellingRunFor(tensor, block->contents));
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
  if (!HoldsFill(fill, from.data() + begin, bytes, source == 1)) return;
  if (bytes != from.bytes() && !(from.in_order() && to.in_order())) return;
  internal::Paint(fill, const_cast<std::byte*>(to.data()) + begin / source * target,
                  bytes / source * target);
  RaiseContents(to, Contents::kUnwritten);
}

}  // namespace aliquot::python
