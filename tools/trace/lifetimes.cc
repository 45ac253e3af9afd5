#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include "tools/trace/export.h"

namespace aliquot::tools::trace {
namespace {

class LifetimesWriter final : public Visitor {
 public:
  LifetimesWriter(const Replay& replay, std::ostream& out) : replay_(replay), out_(out) {
    out_ << "id,lower,upper,size\n";
  }

  void Vanish(const Block& block, Change change) override {
    if (change == Change::kSplit || change == Change::kForward || IsOutside(block.place)) return;
    const Tick first = replay_.first().tick;
    out_ << absl::StrCat("b", rows_++, Suffix(block.label), ",",
                         std::max(block.born, first) - first, ",", replay_.now().tick - first, ",",
                         block.bytes, "\n");
  }

 private:
  // The format has no quoting, so only plain characters of the name are kept. Coming after the
  // row's number, they are never a formula to a spreadsheet.
  std::string Suffix(const Label& label) const {
    std::string name = replay_.names().text(label.tensor != 0 ? label.tensor : label.node);
    std::ranges::replace_if(
        name, [](char c) { return !absl::ascii_isalnum(c) && c != '.' && c != '/'; }, '_');
    return name.empty() ? name : ':' + name;
  }

  const Replay& replay_;
  std::ostream& out_;
  uint64_t rows_ = 0;
};

}  // namespace

absl::Status WriteLifetimes(Replay& replay, std::ostream& out) {
  LifetimesWriter writer(replay, out);
  return replay.Run({&writer});
}

}  // namespace aliquot::tools::trace
