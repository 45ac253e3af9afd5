// One step of a program in shadowed memory, followed through its events.
#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "aliquot/safety/check.h"
#include "runtime/compile/program.h"
#include "runtime/graph/context.h"
#include "safety/shadow_memory.h"

namespace aliquot::internal {

struct WatchOptions {
  Fill fill = Fill::kFresh;         // Of every range that is handed out.
  Fill margin_fill = Fill::kFresh;  // Of the bytes on either side of each block.
  // Compares all memory after each node, which names the writer of any stray byte. Otherwise bytes
  // are compared only when they are read, handed out again or freed, which notices just as much in
  // linear time.
  bool after_each_node = false;
  std::set<ValueId> capture;  // The values of which to keep a copy.
};

struct WatchedRun {
  struct Made {
    size_t digest = 0;  // Of its shape and bytes; zero if it was not made.
    bool in_place = false;
  };

  absl::Status status;  // The step's.
  std::vector<Made> values;
  std::vector<size_t> output_digests;
  std::map<ValueId, std::vector<std::byte>> captured;
  bool saw_damage = false;
  std::vector<Finding> stray_writes;  // If compared after each node.
};

// Stray writes are undone, so that they spoil neither later nodes nor the model's constants. Each
// run draws the same random numbers.
WatchedRun Watch(const Program& program, Context context, std::span<const Tensor* const> feeds,
                 const WatchOptions& watch);

// The first node after `writer` that reads `value`, or else the caller; empty if nobody does.
std::string NextReader(const Program& program, const Instruction& writer, ValueId value);

}  // namespace aliquot::internal
