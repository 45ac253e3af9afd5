// Whether a new block will be written, judged by what became of earlier ones of about its size.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "allocator/arena/address_ranges.h"

namespace aliquot::internal {

// Resident memory saves a block its page faults, but is wasted on one that stays unwritten, and
// is dear to take back while that lives. So it is lent on credit. A block that gets it is marked at
// a few places, and is a debt of its size class until the marks are overwritten. A class earns
// credit by trials: blocks that were denied it, though there was some to spare, and were written.
//
// It reads live blocks, but writes only to those not yet handed out. Not thread-safe.
class WriteForecast {
 public:
  // Whether the next block should get resident memory. `zeros` is for one that is to be cleared.
  bool Trusts(size_t bytes, bool zeros);

  // One of these follows, unless there was no room.
  void NoteTrusted(AddressRange block, bool zeros);
  void NoteDenied(AddressRange block, bool zeros, bool is_trial);

  // Takes back the memory that large debts have left unwritten, since the arena has to grow.
  void Foreclose();

  // For a block that is being freed. False if it has too little memory behind it to be worth
  // keeping.
  bool Retire(uintptr_t address);

  // For a block that is changing its size.
  void Forget(uintptr_t address);

 private:
  struct SizeClass {
    uint8_t credit = 0;  // How many debts it may have.
    uint8_t debts = 0;
    uint8_t streak = 0;   // How many of its blocks in a row were written.
    uintptr_t trial = 0;  // The live block whose fate is awaited.
  };

  struct Block {
    AddressRange range;
    bool zeros;
    uint64_t birth;
    bool overdue = false;
    bool is_offered = false;  // Its pages can be taken back until they are written.
  };

  SizeClass& ClassOf(size_t bytes, bool zeros);
  SizeClass& ClassOf(const Block& block) { return ClassOf(block.range.size(), block.zeros); }
  bool IsPaid(Block& debt);  // Its class bears the consequences.
  void CollectDebts();
  void Cancel(size_t debt);
  void PassTrial(const Block& block);

  uint64_t clock_ = 0;  // Counts blocks.
  uint8_t streak_needed_ = 1;
  size_t debt_bytes_ = 0;
  std::vector<Block> debts_;
  absl::flat_hash_map<uintptr_t, Block> denied_;
  std::array<SizeClass, size_t{64} * 4 * 2> classes_;
};

}  // namespace aliquot::internal
