// Shorthand for making and passing on absl::Status errors.
#pragma once

#include <sstream>
#include <string>
#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "aliquot/allocator/abseil.h"

// Returns from the calling function if `expression`, a Status, is an error.
#define ALIQUOT_RETURN_IF_ERROR(expression)                                 \
  do {                                                                      \
    if (absl::Status aliquot_status = (expression); !aliquot_status.ok()) { \
      return aliquot_status;                                                \
    }                                                                       \
  } while (false)

// Assigns the value of `expression`, a StatusOr, to `target`, or returns its error.
#define ALIQUOT_ASSIGN_OR_RETURN(target, ...) \
  ALIQUOT_INTERNAL_ASSIGN(ALIQUOT_INTERNAL_NAME(aliquot_result_, __LINE__), target, __VA_ARGS__)

#define ALIQUOT_INTERNAL_PASTE(a, b) a##b
#define ALIQUOT_INTERNAL_NAME(a, b) ALIQUOT_INTERNAL_PASTE(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ALIQUOT_INTERNAL_ASSIGN(result, target, ...)   \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

namespace aliquot {

// The pieces as `operator<<` prints them, one after another.
template <typename... Pieces>
[[gnu::noinline]] std::string Text(const Pieces&... pieces) {
  std::ostringstream out;
  (out << ... << pieces);
  return std::move(out).str();
}

// An error for input that is wrong.
template <typename... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(Text(pieces...));
}

// An error for input that is valid, but that aliquot cannot run.
template <typename... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Unsupported(const Pieces&... pieces) {
  return absl::UnimplementedError(Text(pieces...));
}

// `status` with the place where it arose in front of its message. OK stays OK.
template <typename... Pieces>
absl::Status Annotate(const absl::Status& status, const Pieces&... place) {
  if (status.ok()) return status;
  return {status.code(), Text(place..., ": ", status.message())};
}

}  // namespace aliquot
