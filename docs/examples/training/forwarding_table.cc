// Writes the table of docs/forwarding.md from the ops' own declarations.
//
//   forwarding_table docs/forwarding.md            Rewrites the table.
//   forwarding_table docs/forwarding.md --check    Fails if it is out of date.
#include <aliquot/runtime/kernel.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

namespace {

using namespace aliquot;

constexpr std::string_view kHeader = "| Sharing | Ops |\n|---|---|\n";

std::string Sharing(const OpDef& op) {
  constexpr const char* kViews[] = {"", "view of an input", "slices of an input",
                                    "inputs side by side"};
  std::string text = kViews[static_cast<int>(op.views)];
  for (const auto [input, output] : op.forwards) {
    const bool any = input == kAnyInput && op.inputs.max > 1;
    text += Text(text.empty() ? "" : ", ", any ? "any" : Text(std::max(input, 0)), "→", output);
  }
  return text.empty() ? "none" : text;
}

std::string Table() {
  std::map<std::string, std::string> rows;
  for (const OpDef* op : RegisteredOps()) {
    std::string& names = rows[Sharing(*op)];
    names += Text(names.empty() ? "`" : " `", op->name, "`");
  }
  std::string table(kHeader);
  for (const auto& [sharing, names] : rows) table += Text("| ", sharing, " | ", names, " |\n");
  return table;
}

}  // namespace

int main(int argc, char** argv) {
  const bool check = argc == 3 && std::string_view(argv[2]) == "--check";
  std::ostringstream contents;
  if (argc == 2 || check) contents << std::ifstream(argv[1]).rdbuf();
  const std::string page = contents.str();
  const size_t begin = page.find(kHeader);
  if (begin == std::string::npos) {
    std::cerr << "usage: forwarding_table PAGE [--check], where PAGE has the table\n";
    return 2;
  }
  const size_t end = std::min(page.find("\n\n", begin), page.size() - 1) + 1;
  const std::string current = page.substr(0, begin) + Table() + page.substr(end);
  if (current == page) return 0;
  if (!check) return (std::ofstream(argv[1]) << current << std::flush) ? 0 : 2;
  std::cerr << "the table is out of date; run " << argv[0] << " " << argv[1] << "\n";
  return 1;
}
