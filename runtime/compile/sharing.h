// Decides which tensors share bytes, by walking the instructions in order. It knows ops only by
// what they declare.
#pragma once

#include <span>

#include <absl/container/flat_hash_map.h>

#include "runtime/compile/cells.h"
#include "runtime/compile/program.h"

namespace aliquot::internal {

struct Sharing {
  // A Home of the program, and the cell that it stands for.
  struct Placement {
    Home* home;
    const Cell* cell;
    bool allocates;
  };

  Cells cells;
  std::vector<Placement> placements;
  absl::flat_hash_map<const CellGroup*, int> output_of;  // Groups that are an output's storage.
  std::vector<const Cell*> cell_of;                      // By value; null outside the plan.
  std::vector<int64_t> live_bytes;  // During each instruction, outputs' storage left out.
};

// Writes its decisions into `instructions` and `outputs`, over any earlier ones: which views and
// joins are copies, what is forwarded, and the reasons. `outputs` has the graph's outputs.
Sharing DecideSharing(const Graph& graph, std::span<Instruction* const> instructions,
                      std::vector<Operand>& outputs, bool alias, bool forward);

}  // namespace aliquot::internal
