// What the subcommands of `aliquot` have in common.
#pragma once

#include <functional>
#include <string>

#include <absl/status/statusor.h>

#include "allocator/system/byte_size.h"

namespace CLI {
class App;
}

namespace aliquot::tools {

using internal::FormatBytes;
using internal::ParseBytes;

// Exit status 0 or 1. An error is printed and gives 2, but kResourceExhausted gives 1: it does not
// fit.
enum class Answer { kYes = 0, kNo = 1 };

using Action = std::function<absl::StatusOr<Answer>()>;

struct Command {
  std::string name;
  std::string summary;
  int order = 0;  // In `--help`.
  // Adds the options to the subcommand, and returns what to do once they are parsed.
  std::function<Action(CLI::App&)> define;
};

// For use at namespace scope. Always true.
bool RegisterCommand(Command command);

// Runs the subcommand that the arguments name, and returns the exit status.
int Dispatch(int argc, char** argv);

// `text` with control characters escaped, so that a name from a file cannot drive the terminal.
std::string Printable(std::string_view text);

}  // namespace aliquot::tools
