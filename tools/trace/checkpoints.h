// What activation checkpointing would spare, if each of a row of numbered modules were wrapped.
#pragma once

#include <deque>
#include <map>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "tools/trace/what_if.h"

namespace aliquot::tools::trace {

// Whether a part of a module's path is its number among its siblings.
bool IsNumeral(std::string_view part);

// A wrapped module keeps only its result, and makes the rest again as its backward pass begins.
class Checkpoints {
 public:
  // One forward pass through such a module.
  struct Call {
    std::string_view family;  // Its path, with * for its number.
    Tick end = 0;
    Tick backward_begin = 0;
    const void* last_op = nullptr;
  };

  explicit Checkpoints(const Names& names) : names_(names) {}

  // `op` tells the call of an op from others. Gives the call that makes the block, if there is one.
  const Call* NoteBlock(const Block& block, const void* op);
  // For an activation that the backward pass lets go.
  void NoteUse(const Block& block, const Call& call, const void* op);

  std::map<std::string_view, std::vector<Spare>>& spares_by_family() { return spares_; }

 private:
  struct Member {
    std::string family;
    Call* latest = nullptr;
  };

  Member* MemberOf(TextId module);

  const Names& names_;
  std::map<std::string, Member> members_;  // By path.
  absl::flat_hash_map<TextId, Member*> members_of_modules_;
  const Member* in_forward_ = nullptr;
  std::deque<Call> calls_;
  std::map<std::string_view, std::vector<Spare>> spares_;
};

}  // namespace aliquot::tools::trace
