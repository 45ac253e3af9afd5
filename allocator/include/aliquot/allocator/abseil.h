// Abseil's types cross this interface, and their layouts differ from one release to the next. A
// program with another Abseil than the library's would link, and then misread every Status.
#pragma once

#include <absl/base/config.h>

// The build writes it, and installs it beside this file.
#if __has_include("aliquot_abseil_release.h")
#include "aliquot_abseil_release.h"
#if ABSL_LTS_RELEASE_VERSION + 0 != ALIQUOT_ABSEIL_RELEASE
#error "aliquot was built with another Abseil. Use that release, rebuild aliquot, or use its C API."
#endif
#endif
