#include <algorithm>
#include <cstdio>
#include <iostream>
#include <map>
#include <new>
#include <vector>

#include <CLI/CLI.hpp>

#include "tools/command.h"

namespace aliquot::tools {
namespace {

constexpr int kBadInput = 2;

std::vector<Command>& Commands() {
  static std::vector<Command> commands;
  return commands;
}

int ExitStatus(const absl::StatusOr<Answer>& answer) {
  if (answer.ok()) return static_cast<int>(*answer);
  std::cerr << "aliquot: " << Printable(std::string(answer.status().message())) << '\n';
  return absl::IsResourceExhausted(answer.status()) ? static_cast<int>(Answer::kNo) : kBadInput;
}

int ParseAndRun(int argc, char** argv) {
  CLI::App app("Runs tensor programs in little memory, and shows where it goes.", "aliquot");
  app.set_version_flag("--version", ALIQUOT_VERSION);
  app.require_subcommand(1);
  std::ranges::sort(Commands(), {}, &Command::order);
  std::map<const CLI::App*, Action> actions;
  for (const Command& command : Commands()) {
    CLI::App* subcommand = app.add_subcommand(command.name, command.summary);
    actions[subcommand] = command.define(*subcommand);
  }
  try {
    app.parse(argc, argv);
    return ExitStatus(actions.at(app.get_subcommands().front())());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  } catch (const std::bad_alloc&) {
    return ExitStatus(absl::ResourceExhaustedError("out of memory"));
  }
}

}  // namespace

int Dispatch(int argc, char** argv) {
  const int status = ParseAndRun(argc, argv);
  if (std::cout.flush() && std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
  return ExitStatus(absl::DataLossError("cannot write to standard output"));
}

bool RegisterCommand(Command command) {
  Commands().push_back(std::move(command));
  return true;
}

}  // namespace aliquot::tools
