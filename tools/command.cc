#include "tools/command.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

namespace aliquot::tools {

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
