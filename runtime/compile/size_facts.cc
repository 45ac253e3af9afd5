#include "runtime/compile/size_facts.h"

#include "runtime/compile/feed_form.h"

namespace aliquot::internal {
namespace {

// Absent if the term has no result any more.
std::optional<int64_t> ResultOfTerm(SizeFacts::Term term, const Ints& earlier, const Graph& graph) {
  using enum SizeFacts::Term::Kind;
  const auto [kind, a, b] = term;
  switch (kind) {
    case kProduct: {
      int64_t product = 0;
      if (__builtin_mul_overflow(earlier[a], earlier[b], &product)) return std::nullopt;
      return product;
    }
    case kQuotient:
      return earlier[b] > 0 ? std::optional(earlier[a] / earlier[b]) : std::nullopt;
    case kEqual:
      return earlier[a] == earlier[b];
    case kLess:
      return earlier[a] < earlier[b];
    case kNumber:
      return a;
    case kAxis:
      return graph.values[a].type->shape[b];
    case kElement: {
      const Tensor& list = graph.values[a].constant;
      if (b >= list.elements()) return std::nullopt;
      return list.dtype() == DType::kInt32 ? list.data<int32_t>()[b] : list.data<int64_t>()[b];
    }
    case kSameType:
      return graph.values[a].type == graph.values[b].type;
    case kSameContents:
      return HaveSameContents(graph.values[a].constant, graph.values[b].constant);
  }
  return std::nullopt;
}

}  // namespace

int SizeFacts::Add(Term term) {
  const auto [entry, is_new] = indices_.try_emplace(term, static_cast<int>(entries_.size()));
  if (is_new) entries_.push_back({term});
  return entry->second;
}

void SizeFacts::Close(absl::FunctionRef<void(ValueId&)> rename) {
  std::vector<bool> is_needed(entries_.size());
  for (size_t i = entries_.size(); i-- > 0;) {
    const auto& [term, relied_on] = entries_[i];
    if (relied_on) is_needed[i] = true;
    if (is_needed[i] && term.kind < Term::kNumber) is_needed[term.a] = is_needed[term.b] = true;
  }
  std::vector<Entry> kept;
  std::vector<int> new_index(entries_.size());
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!is_needed[i]) continue;
    new_index[i] = static_cast<int>(kept.size());
    Term& term = kept.emplace_back(entries_[i]).term;
    if (term.kind < Term::kNumber) term = {term.kind, new_index[term.a], new_index[term.b]};
    if (term.kind < Term::kAxis) continue;
    auto value = static_cast<ValueId>(term.a);
    rename(value);
    term.a = value;
    if (term.kind >= Term::kSameType) rename(term.b);
  }
  kept.shrink_to_fit();
  entries_ = std::move(kept);
  indices_ = decltype(indices_)();
}

bool SizeFacts::HoldFor(const Graph& graph) const {
  Ints results;
  results.reserve(entries_.size());
  for (const auto& [term, relied_on] : entries_) {
    const std::optional<int64_t> result = ResultOfTerm(term, results, graph);
    if (!result || (relied_on && relied_on != result)) return false;
    results.push_back(*result);
  }
  return true;
}

}  // namespace aliquot::internal
