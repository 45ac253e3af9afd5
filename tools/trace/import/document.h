// Plain data, as JSON or a pickle holds it.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

namespace aliquot::tools::trace {

inline constexpr size_t kMaxImportBytes = size_t{2} << 30;
inline constexpr size_t kMaxImportValues = 100'000'000;
inline constexpr size_t kMaxImportContainers = 20'000'000;
inline constexpr size_t kMaxImportNesting = 64;

// False if it is None, or missing.
struct Value {
  enum Kind : uint8_t { kNone, kInteger, kReal, kText, kList, kDict };

  explicit operator bool() const { return kind != kNone; }

  Kind kind = kNone;
  int64_t bits = 0;  // The integer, the bits of the real, or an index into the document.
};

// Containers refer to one another by index, so they may be shared or form a cycle, and nothing here
// recurses. Sharing lets a small file stand for a vast one. So reading is metered: after work out
// of proportion to the document's size, every container seems empty, and status() says why.
class Document {
 public:
  Value root() const { return root_; }
  const absl::Status& status() const { return status_; }

  // Each gives nothing for a value of another kind.
  std::span<const Value> Items(Value list);
  Value Get(Value dict, std::string_view key);
  std::string_view TextOf(Value value) const;
  static std::optional<int64_t> IntegerOf(Value value);
  static std::optional<double> NumberOf(Value value);

  // For parsers. Past a limit, they set the status. Texts are cut to the length that traces allow.
  Value NewText(std::string_view text);
  Value NewContainer(Value::Kind kind);
  void Append(Value container,
              std::span<const Value> items);  // For a dict, keys and values by turns.
  void SetRoot(Value root) { root_ = root; }
  void Fail(const absl::Status& error) { status_.Update(error); }

 private:
  struct Container {
    std::vector<Value> items;
    size_t height = 1;
  };

  std::span<const Value> Contents(Value value, Value::Kind kind);

  Value root_;
  absl::Status status_;
  std::vector<Container> containers_;
  std::deque<std::string> texts_;
  absl::flat_hash_map<std::string_view, int64_t> text_indices_;
  size_t values_ = 0;
  size_t work_ = 0;
};

// The result does not refer to `bytes`.
absl::StatusOr<Document> ParseJson(std::string_view bytes);

// Protocols 2 to 5. A tuple or a set is a list, and a bool an integer. Nothing is ever run: a
// pickle that names a class or a function is refused.
absl::StatusOr<Document> ParsePickle(std::string_view bytes);

}  // namespace aliquot::tools::trace
