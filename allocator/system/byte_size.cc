#include "allocator/system/byte_size.h"

#include <cmath>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

namespace aliquot::internal {

std::string FormatBytes(double bytes) {
  if (std::abs(bytes) < 1024) return absl::StrFormat("%.0f B", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (std::abs(bytes) < 1024) return absl::StrFormat("%.2f %s", bytes, unit);
  }
  return absl::StrFormat("%.2f TiB", bytes / 1024);
}

absl::StatusOr<size_t> ParseBytes(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view number = lower;
  double unit = 1;
  absl::ConsumeSuffix(&number, "b");
  const bool binary = absl::ConsumeSuffix(&number, "i");
  if (const size_t power =
          number.empty() ? std::string::npos : std::string_view("kmgt").find(number.back());
      power != std::string::npos) {
    unit = std::pow(1024, power + 1);
    number.remove_suffix(1);
  }
  double count = 0;
  if (absl::SimpleAtod(number, &count) && count >= 0 && count * unit < 0x1p63 &&
      (unit > 1 || !binary)) {
    return static_cast<size_t>(count * unit);
  }
  return absl::InvalidArgumentError("'" + text + "' is no size, such as 4096, 64K or 5.5MiB");
}

}  // namespace aliquot::internal
