#include "allocator/arena/write_forecast.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "allocator/system/pages.h"

namespace aliquot::internal {
namespace {

// Debts up to this, in all, need no credit, so a loop's small buffers never wait for the system.
constexpr size_t kOverdraftBytes = size_t{4} << 20;
constexpr uint8_t kMaxCredit = 8;
// A debt is overdue once so many other blocks were made.
constexpr uint64_t kTerm = 16;
// Once a large debt was overdue, each class must have this many written blocks in a row.
constexpr uint8_t kWaryStreak = 8;
// A larger debt would pass glibc's peak by itself, so its pages are only offered.
constexpr size_t kMallocKeepsBytes = size_t{32} << 20;

constexpr uint64_t kUnwrittenMark = 0x7ff9'a11c'7fe0'07d5;
constexpr size_t kSamples = 8;

// One place in each eighth, at uneven distances so that no stride meets them all.
uintptr_t SampleOf(AddressRange block, size_t index, size_t bytes) {
  const size_t stride = (block.size() - 2 * bytes) / kSamples;
  const size_t offset = index * stride + stride / 256 * ((index + 1) * 157 % 256);
  return (block.begin + offset + bytes - 1) & -bytes;
}

// The block's owner may be writing meanwhile. Either answer is then as good.
[[gnu::no_sanitize_thread]] bool DiffersFrom(uint64_t mark, uintptr_t address, size_t bytes) {
  const auto* words = reinterpret_cast<const volatile uint64_t*>(address);
  for (size_t i = 0; i < bytes / sizeof mark; ++i) {
    if (words[i] != mark) return true;
  }
  return false;
}

// Zeros are their own mark, but data has many, so more of it is looked at.
uint64_t MarkFor(bool zeros) { return zeros ? 0 : kUnwrittenMark; }
size_t MarkBytesFor(bool zeros) { return zeros ? 512 : sizeof kUnwrittenMark; }

// For a block that began with no memory. A page that was only read also counts as resident, which
// is common for zeros, so those must have changed.
bool IsHalfWritten(AddressRange block, bool zeros) {
  constexpr size_t kBytes = 4096;
  size_t written = 0;
  for (size_t i = 0; i < kSamples && written < kSamples / 2; ++i) {
    const uintptr_t sample = SampleOf(block, i, kBytes);
    const std::optional<bool> resident = IsResident(reinterpret_cast<void*>(sample));
    if (resident.value_or(true) && ((resident && !zeros) || DiffersFrom(0, sample, kBytes))) {
      ++written;
    }
  }
  return written == kSamples / 2;
}

void Lengthen(uint8_t& streak) { streak = std::min<uint8_t>(streak + 1, kWaryStreak); }

}  // namespace

WriteForecast::SizeClass& WriteForecast::ClassOf(size_t bytes, bool zeros) {
  const size_t octave = std::bit_width(bytes) - 1;
  return classes_[(octave * 4 + (bytes >> (octave - 2)) % 4) * 2 + (zeros ? 1 : 0)];
}

bool WriteForecast::IsPaid(Block& debt) {
  const size_t bytes = MarkBytesFor(debt.zeros);
  for (size_t i = 0; i < kSamples; ++i) {
    if (DiffersFrom(MarkFor(debt.zeros), SampleOf(debt.range, i, bytes), bytes)) continue;
    if (clock_ - debt.birth >= kTerm && !std::exchange(debt.overdue, true) &&
        debt.range.size() > kOverdraftBytes) {
      ClassOf(debt).credit = ClassOf(debt).streak = 0;
      streak_needed_ = kWaryStreak;
    }
    return false;
  }
  Lengthen(ClassOf(debt).streak);
  return true;
}

void WriteForecast::Cancel(size_t debt) {
  --ClassOf(debts_[debt]).debts;
  debt_bytes_ -= debts_[debt].range.size();
  debts_[debt] = debts_.back();
  debts_.pop_back();
}

void WriteForecast::CollectDebts() {
  for (size_t i = debts_.size(); i-- > 0;) {
    if ((!debts_[i].overdue || clock_ % kTerm == 0) && IsPaid(debts_[i])) Cancel(i);
  }
}

void WriteForecast::PassTrial(const Block& block) {
  SizeClass& size_class = ClassOf(block);
  size_class.trial = 0;
  Lengthen(size_class.streak);
  if (size_class.credit == 0 ||
      (size_class.streak >= streak_needed_ && size_class.credit < kMaxCredit)) {
    ++size_class.credit;
  }
}

bool WriteForecast::Trusts(size_t bytes, bool zeros) {
  ++clock_;
  CollectDebts();
  SizeClass& size_class = ClassOf(bytes, zeros);
  if (const auto trial = denied_.find(size_class.trial);
      trial != denied_.end() && IsHalfWritten(trial->second.range, zeros)) {
    PassTrial(trial->second);
  }
  return debt_bytes_ + bytes <= kOverdraftBytes ||
         (size_class.debts < size_class.credit && size_class.streak >= streak_needed_);
}

void WriteForecast::NoteTrusted(AddressRange block, bool zeros) {
  debts_.push_back({block, zeros, clock_});
  ++ClassOf(block.size(), zeros).debts;
  debt_bytes_ += block.size();
  for (size_t i = 0; i < kSamples; ++i) {
    const size_t bytes = MarkBytesFor(zeros);
    std::fill_n(reinterpret_cast<uint64_t*>(SampleOf(block, i, bytes)), bytes / sizeof(uint64_t),
                MarkFor(zeros));
  }
  // Zeros are written after this, so nothing would be left to take back.
  if (zeros || block.size() <= kMallocKeepsBytes) return;
  const AddressRange pages = block.Inner(kHugePageBytes);
  OfferPages(pages.data(), pages.size());
  debts_.back().is_offered = true;
}

void WriteForecast::Foreclose() {
  for (Block& debt : debts_) {
    if (!std::exchange(debt.is_offered, false)) continue;
    const size_t part = debt.range.size() / kSamples;
    for (size_t i = 0; i < kSamples; ++i) {
      const size_t bytes = MarkBytesFor(false);
      if (DiffersFrom(kUnwrittenMark, SampleOf(debt.range, i, bytes), bytes)) continue;
      const uintptr_t begin = debt.range.begin + i * part;
      const AddressRange pages = AddressRange{begin, begin + part}.Inner(kHugePageBytes);
      ReclaimOfferedPages(pages.data(), pages.size());
      ClassOf(debt).credit = ClassOf(debt).streak = 0;
    }
  }
}

void WriteForecast::NoteDenied(AddressRange block, bool zeros, bool is_trial) {
  denied_.insert({block.begin, {block, zeros, clock_}});
  if (is_trial) ClassOf(block.size(), zeros).trial = block.begin;
}

bool WriteForecast::Retire(uintptr_t address) {
  bool worth_keeping = true;
  if (const auto found = denied_.find(address); found != denied_.end()) {
    const Block& block = found->second;
    worth_keeping = IsHalfWritten(block.range, block.zeros);
    if (!worth_keeping) {
      ClassOf(block).streak = 0;
    } else if (ClassOf(block).trial == address) {
      CollectDebts();
      PassTrial(block);
    }
  }
  for (Block& debt : debts_) {
    if (debt.range.begin == address) IsPaid(debt);
  }
  Forget(address);
  return worth_keeping;
}

void WriteForecast::Forget(uintptr_t address) {
  if (const auto found = denied_.find(address); found != denied_.end()) {
    if (uintptr_t& trial = ClassOf(found->second).trial; trial == address) trial = 0;
    denied_.erase(found);
  }
  for (size_t i = debts_.size(); i-- > 0;) {
    if (debts_[i].range.begin == address) Cancel(i);
  }
}

}  // namespace aliquot::internal
