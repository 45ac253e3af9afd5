// How the C interface fails: with a status or null, and a message that the thread keeps.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "aliquot/bindings/aliquot.h"

namespace aliquot::c {

aliquot_status Fail(aliquot_status status, absl::string_view message);

inline std::nullptr_t Refuse(const char* message) {
  Fail(ALIQUOT_INVALID_ARGUMENT, message);
  return nullptr;
}

// Lets no exception out to C.
aliquot_status Run(absl::FunctionRef<absl::Status()> function);

}  // namespace aliquot::c
