// Finds the elements of a tensor that were never written, or were freed, by the guard's fills.
//
// A fill is a NaN that no arithmetic makes, an impossible bool, and an absurd 64-bit integer. A
// narrower integer can hold it by chance, so that counts only in a run that is too long for chance,
// and below 32 bits, only in a block that was made empty. A block that is known to be written is
// never scanned.
#pragma once

#include "allocator/guard/inspector.h"
#include "bindings/python/check/elements.h"

namespace aliquot::python {

using Contents = internal::GuardInspector::Contents;

// What is known of the tensor's block. Memory that is not the guard's counts as written.
Contents ContentsOf(const Elements& tensor);

// Sets that, or raises it if it is lower. To call a block written, the tensor must fill it, unless
// the block is `new`: the rest of that is then nobody's.
void SetContents(const Elements& tensor, Contents contents, bool is_new);
void RaiseContents(const Elements& tensor, Contents contents);

// For bytes that are new and have not been handed to the program. PyTorch's deterministic mode
// paints those with values that a program may write too, so this puts the guard's fill back.
void RestoreFreshFill(std::span<const std::byte> bytes);

// Whether one element of two bytes or more holds a fill.
bool IsFill(const std::byte* element, const ElementType& type);

struct BadElements {
  ByteOffsets bytes;  // From the first of them to the last.
  bool freed = false;
};

std::optional<BadElements> FindBadElements(const Elements& tensor);

// Reports that `op` reads them.
void ReportBadRead(const Elements& tensor, BadElements bad, std::string name, std::string_view op);

// A conversion to another type would turn the fill into plausible numbers, so this puts it back.
void CarryFill(const Elements& from, const Elements& to);

}  // namespace aliquot::python
