// What passes have found out about sizes, as a list of small calculations and their results.
#pragma once

#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

class SizeFacts {
 public:
  struct Term {
    enum Kind : uint8_t {
      // Of two earlier terms.
      kProduct,
      kQuotient,
      kEqual,
      kLess,
      kNumber,  // `a` itself.
      // Of the value `a` and an index.
      kAxis,
      kElement,
      // Of two values.
      kSameType,
      kSameContents,
    };

    bool operator==(const Term&) const = default;
    template <typename State>
    friend State AbslHashValue(State state, const Term& term) {
      return State::combine(std::move(state), term.kind, term.a, term.b);
    }

    Kind kind = kNumber;
    int64_t a = 0;
    int32_t b = 0;
  };

  // Its index, by which later terms name it.
  int Add(Term term);
  // Notes that a decision rests on the term having this result.
  void Rely(int term, int64_t result) { entries_[term].relied_on = result; }

  // Ends the recording, and drops the terms that nothing rests on. `rename` may put an equal value
  // in the place of each that a term reads.
  void Close(absl::FunctionRef<void(ValueId&)> rename);
  // Whether each result is still the same. No value may have changed its rank or element type.
  bool HoldFor(const Graph& graph) const;
  size_t bytes() const { return entries_.capacity() * sizeof(Entry); }

 private:
  struct Entry {
    Term term;
    std::optional<int64_t> relied_on;
  };

  std::vector<Entry> entries_;
  absl::flat_hash_map<Term, int> indices_;
};

}  // namespace aliquot::internal
