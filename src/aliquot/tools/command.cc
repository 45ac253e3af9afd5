#include "aliquot/tools/command.h"

#include <cmath>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

namespace aliquot::tools {

std::string FormatBytes(double bytes) {
  if (std::abs(bytes) < 1024) return absl::StrFormat("%.0f B", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (std::abs(bytes) < 1024) return absl::StrFormat("%.2f %s", bytes, unit);
  }
  return absl::StrFormat("%.2f TiB", bytes / 1024);
}

std::string Printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c != '\n' && absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&result, "\\x%02x", c);
    } else {
      result += c;
    }
  }
  return result;
}

}  // namespace aliquot::tools
