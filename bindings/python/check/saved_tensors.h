// Notices that a tensor changed between the op that saved it and the node that uses it, though its
// version, which is all that autograd looks at, did not.
//
// Autograd does not say what it saves, short of hooks that would switch its own check off. So every
// tensor of a call that makes nodes is remembered, and is compared only if one of those nodes hands
// it to an op. The oldest are forgotten once the imprints take 32 MiB.
#pragma once

#include <memory>

#include "bindings/python/check/operand.h"

namespace aliquot::python {

struct SavingCall {
  std::string name;
  bool is_users = false;  // Its backward pass may change what it saved before it calls any op.
  uint64_t thread = 0;
  uint64_t first_node = 0;
  uint64_t end_node = 0;
};

// Remembers those that are still alive, as they are now. Thread-safe.
void RememberSaved(SavingCall call, std::vector<WeakOperand> candidates);
void ForgetAllSaved();

struct SavedRecord;

// One run of one node of the backward pass.
class BackwardNode {
 public:
  BackwardNode(std::string name, uint64_t thread, uint64_t sequence);

  // Reports the operand if it is a saved tensor, or a view of one, and has changed.
  void Uses(const Operand& operand);

 private:
  enum class Progress : uint8_t { kUnchecked, kStorageIsSound, kChecked };

  std::string name_;
  std::shared_ptr<const SavedRecord> record_;
  std::vector<Progress> progress_;
};

}  // namespace aliquot::python
