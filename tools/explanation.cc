#include "tools/explanation.h"

#include <algorithm>
#include <ostream>

#include <absl/strings/str_format.h>

#include "aliquot/allocator/status.h"
#include "ops/passes/cut/apply.h"
#include "tools/command.h"

namespace aliquot::tools {
namespace {

std::string Size(size_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

}  // namespace

void Explanation::AddEntry(const Event& event) {
  constexpr const char* kPlaces[] = {"heap", "arena", "output", "read-only"};
  auto pending = pending_.extract(std::string(event.tensor));
  Entry& entry = entries_.emplace_back(pending ? std::move(pending.mapped()) : Entry());
  entry.tensor = event.tensor;
  entry.node = event.node;
  entry.op = event.op;
  entry.type = Text(event.dtype, Shape(event.shape.begin(), event.shape.end()));
  entry.bytes = event.bytes;
  entry.place = event.bytes == 0 ? "nowhere" : kPlaces[static_cast<int>(event.place)];
  if (event.place == Place::kArena) {
    entry.arena_offset = static_cast<const std::byte*>(event.address) - arena_;
  }
  if (entry.made.empty()) entry.made = "new";
  entry.live_bytes = live_bytes_;
}

void Explanation::Record(const Event& event) {
  const auto pending = [&]() -> Entry& { return pending_[std::string(event.tensor)]; };
  const size_t counted = event.place == Place::kOutput ? 0 : event.bytes;
  switch (event.kind) {
    case EventKind::kHold:
      if (event.place == Place::kArena) arena_ = static_cast<const std::byte*>(event.address);
      break;
    case EventKind::kAllocate:
      live_bytes_ += counted;
      if (event.source != nullptr && !event.tensor.empty()) {
        const auto offset = static_cast<const std::byte*>(event.address) -
                            static_cast<const std::byte*>(event.source);
        pending().made = Text("new, at +", offset, " in a scope of ", Size(event.source_bytes));
      }
      break;
    case EventKind::kRelease:
      live_bytes_ -= counted;
      break;
    case EventKind::kSlice:
      pending().made = Text("a view of ", event.source_tensor);
      break;
    case EventKind::kJoin:
      pending().made = "joined where its parts lie";
      break;
    case EventKind::kForward:
      pending().made = Text("in place over ", event.source_tensor);
      break;
    case EventKind::kForwardRefused:
      ++refused_[event.reason];
      pending().notes.push_back(
          Text("not over ", event.source_tensor, ": ", Describe(event.reason)));
      break;
    case EventKind::kCopy:
      copied_[event.reason] += event.bytes;
      pending().notes.push_back(Text("copied ", Size(event.bytes), " from ", event.source_tensor,
                                     ": ", Describe(event.reason)));
      if (event.node.empty()) {
        pending().made = "handed over";
        AddEntry(event);
      }
      break;
    case EventKind::kOutput:
      AddEntry(event);
      break;
    default:
      break;
  }
}

void Explanation::Print(std::ostream& out) const {
  constexpr size_t kWidestName = 40;
  size_t width = 6;
  for (const Entry& entry : entries_)
    width = std::max(width, std::min(entry.tensor.size(), kWidestName));
  const auto row = [&](const std::string& tensor, const std::string& op, const std::string& type,
                       const std::string& size, const std::string& place, const std::string& live,
                       const std::string& made) {
    out << Printable(absl::StrFormat("%-*s  %-18s %-26s %10s  %-16s %10s  %s",
                                     static_cast<int>(width), tensor, op, type, size, place, live,
                                     made))
        << '\n';
  };
  row("tensor", "op", "type", "size", "place", "all live", "made");
  for (const Entry& entry : entries_) {
    row(entry.tensor, entry.op, entry.type, Size(entry.bytes),
        entry.arena_offset ? Text("arena+", *entry.arena_offset) : entry.place,
        Size(entry.live_bytes), entry.made);
    for (const std::string& note : entry.notes) out << "    " << Printable(note) << '\n';
  }
  out << '\n';
  const auto peak = std::ranges::max_element(entries_, {}, &Entry::live_bytes);
  if (peak != entries_.end()) {
    out << "Peak\n  " << Size(peak->live_bytes) << " of tensors at node '" << Printable(peak->node)
        << "' (" << peak->op << ")\n\n";
  }
  if (!copied_.empty()) out << "Copies\n";
  for (const auto& [reason, bytes] : copied_)
    out << "  " << Size(bytes) << ": " << Describe(reason) << '\n';
  if (!copied_.empty()) out << '\n';
  if (!refused_.empty()) out << "Refused forwards\n";
  for (const auto& [reason, count] : refused_)
    out << "  " << count << ": " << Describe(reason) << '\n';
  if (!refused_.empty()) out << '\n';
}

std::vector<std::string> DescribeCuts(const internal::Program& program) {
  std::vector<std::string> cuts;
  for (const Node& node : program.graph.nodes) {
    const auto& cut = node.attributes.Get<std::string>(ops::cut::kDescription);
    if (!cut.empty() && (cuts.empty() || cuts.back() != cut)) cuts.push_back(cut);
  }
  return cuts;
}

}  // namespace aliquot::tools
