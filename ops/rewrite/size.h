// A size that a pass may calculate with and compare, so that the plan holds for all sizes at which
// each comparison comes out the same.
#pragma once

#include <algorithm>
#include <vector>

#include <absl/container/inlined_vector.h>

#include "runtime/compile/size_facts.h"

namespace aliquot::ops {

// What a pass has read since its last change.
struct Readings {
  using Term = internal::SizeFacts::Term;

  internal::SizeFacts* facts = nullptr;  // Null if nobody will resize the plan.
  std::vector<std::pair<int, int64_t>> results;
  std::vector<ValueId> constants;
};

// Valid while its Readings is.
class Size {
 public:
  using Term = Readings::Term;

  Size(int64_t number = 0) : value_(number) {}  // NOLINT(google-explicit-constructor)
  Size(int64_t value, Term term, Readings& readings) : value_(value) {
    if (readings.facts == nullptr) return;
    term_ = readings.facts->Add(term);
    readings_ = &readings;
  }

  // The plan then holds for this number alone.
  int64_t Fix() const {
    if (readings_ != nullptr) readings_->results.emplace_back(term_, value_);
    return value_;
  }

  friend Size operator*(Size a, Size b) { return Of(Term::kProduct, a, b, a.value_ * b.value_); }
  // `b` is positive.
  friend Size operator/(Size a, Size b) { return Of(Term::kQuotient, a, b, a.value_ / b.value_); }
  friend bool operator==(Size a, Size b) {
    return Of(Term::kEqual, a, b, a.value_ == b.value_).Fix() != 0;
  }
  friend bool operator<(Size a, Size b) {
    return Of(Term::kLess, a, b, a.value_ < b.value_).Fix() != 0;
  }

 private:
  static Size Of(Term::Kind kind, Size a, Size b, int64_t result) {
    Readings* const readings = a.readings_ != nullptr ? a.readings_ : b.readings_;
    if (readings == nullptr) return result;
    const auto term = [&](Size size) {
      return size.readings_ != nullptr ? size.term_
                                       : readings->facts->Add({Term::kNumber, size.value_});
    };
    return {result, {kind, term(a), term(b)}, *readings};
  }

  int64_t value_;
  int term_ = -1;
  Readings* readings_ = nullptr;
};

using Dims = absl::InlinedVector<Size, 5>;

inline bool IsEmpty(const Dims& dims) { return std::ranges::count(dims, Size(0)) > 0; }

inline bool HasOneElement(const Dims& dims) {
  return std::ranges::all_of(dims, [](Size size) { return size == 1; });
}

inline Size Elements(const Dims& dims) {
  Size product = 1;
  for (const Size size : dims) product = product * size;
  return product;
}

}  // namespace aliquot::ops
