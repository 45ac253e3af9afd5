#include "tools/trace/checkpoints.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

namespace aliquot::tools::trace {

bool IsNumeral(std::string_view part) {
  return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
}

Checkpoints::Member* Checkpoints::MemberOf(TextId module) {
  const auto [entry, is_new] = members_of_modules_.try_emplace(module);
  const std::string& path = names_.text(module);
  for (size_t begin = 0, end = 0; is_new && begin < path.size(); begin = end + 1) {
    end = std::min(path.find('.', begin), path.size());
    if (!IsNumeral(std::string_view(path).substr(begin, end - begin))) continue;
    return entry->second = &members_
                                .try_emplace(path.substr(0, end),
                                             Member{absl::StrCat(path.substr(0, begin), "*")})
                                .first->second;
  }
  return entry->second;
}

const Checkpoints::Call* Checkpoints::NoteBlock(const Block& block, const void* op) {
  Member* const member = MemberOf(block.label.module);
  if (block.label.pass != Pass::kForward) {
    in_forward_ = nullptr;
    Call* const call =
        member != nullptr && block.label.pass == Pass::kBackward ? member->latest : nullptr;
    if (call != nullptr && call->backward_begin == 0) call->backward_begin = block.born;
    return nullptr;
  }
  const bool begins = std::exchange(in_forward_, member) != member;
  if (member == nullptr) return nullptr;
  if (begins) member->latest = &calls_.emplace_back(Call{member->family});
  member->latest->end = block.born;
  member->latest->last_op = op;
  return member->latest;
}

void Checkpoints::NoteUse(const Block& block, const Call& call, const void* op) {
  if (op == call.last_op || call.backward_begin <= call.end) return;
  spares_[call.family].push_back({block.born, call.end + 1, call.backward_begin, block.bytes});
}

}  // namespace aliquot::tools::trace
