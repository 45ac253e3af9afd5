// What PyTorch's ops do with their arguments, beyond what their schemas say.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "python/aliquot/_torch/check_table.h"

namespace aliquot::python {

// What becomes of the values that an argument holds before the call.
enum class Use : uint8_t {
  kRead,         // The result depends on all of them.
  kMoved,        // Some or all are copied, and so may still be unwritten.
  kViewed,       // As kMoved, but they may not be touched at all.
  kOverwritten,  // None matters.
  kIgnored,      // Only the shape matters, or it is not known what does.
  kStatistics,   // Batch norm's running statistics, which PyTorch changes without declaring it.
};

// Whether an argument that is written may share bytes with one that is read.
enum class Bears : uint8_t {
  kAnyOverlap,
  kTheSameTensor,  // Only if each index has one address in both.
  kOnlySelf,       // As kTheSameTensor, for `self` or `bias` alone.
  kNoOverlap,
};

struct OpRules {
  bool built_in = false;  // It is taken to keep to its schema, and its inside is not looked at.
  bool makes_empty = false;
  bool leaves_new_bytes = false;  // Of its result's storage, it writes none that it has added.
  bool is_idempotent = false;     // Each element gets the same value however often it is applied.
  bool converts = false;          // It may copy an argument to another type.
  bool may_save = true;           // For the backward pass.
  Bears bears = Bears::kTheSameTensor;
  std::vector<Use> uses;  // One for each argument.
};

OpRules RulesOf(const TorchSchema& schema);

// Whether one of the shell patterns, which spaces part, matches the name.
bool MatchesAny(std::string_view name, std::string_view patterns);

}  // namespace aliquot::python
