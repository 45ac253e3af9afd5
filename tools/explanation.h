// What the events of one step say about each tensor.
#pragma once

#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/compile/program.h"

namespace aliquot::tools {

// For one step, on one thread.
class Explanation final : public EventSink {
 public:
  struct Entry {
    std::string tensor, node, op, type;
    size_t bytes = 0;
    std::string place;
    std::optional<size_t> arena_offset;
    std::string made;                // Such as "in place over x".
    size_t live_bytes = 0;           // In all, once it is made.
    std::vector<std::string> notes;  // Copies and refusals, with their reasons.
  };

  void Record(const Event& event) override;

  const std::vector<Entry>& entries() const { return entries_; }
  void Print(std::ostream& out) const;

 private:
  void AddEntry(const Event& event);

  std::vector<Entry> entries_;
  std::map<std::string, Entry, std::less<>> pending_;  // Outputs of the node that is running.
  const std::byte* arena_ = nullptr;
  size_t live_bytes_ = 0;
  std::map<Reason, size_t> copied_, refused_;
};

// One line for each cut in a plan.
std::vector<std::string> DescribeCuts(const internal::Program& program);

}  // namespace aliquot::tools
