#include "tools/trace/import/document.h"

#include <algorithm>
#include <bit>

#include <nlohmann/json.hpp>

#include "aliquot/allocator/status.h"
#include "allocator/trace/format.h"

namespace aliquot::tools::trace {
namespace {

// The events of nlohmann's parser, which does not recurse. Their names are the library's.
class JsonBuilder {
 public:
  explicit JsonBuilder(Document& document) : document_(document) {}

  bool null() { return Add({}); }
  bool boolean(bool value) { return Add({Value::kInteger, value ? 1 : 0}); }
  bool number_integer(int64_t value) { return Add({Value::kInteger, value}); }
  bool number_unsigned(uint64_t value) { return number_integer(static_cast<int64_t>(value)); }
  bool number_float(double value, const std::string&) {
    return Add({Value::kReal, std::bit_cast<int64_t>(value)});
  }
  bool string(const std::string& text) { return Add(document_.NewText(text)); }
  bool key(const std::string& text) { return string(text); }
  bool binary(const nlohmann::json::binary_t&) { return null(); }
  bool start_object(size_t) { return Open(Value::kDict); }
  bool start_array(size_t) { return Open(Value::kList); }
  bool end_object() { return Close(); }
  bool end_array() { return Close(); }

  bool parse_error(size_t position, const std::string&, const std::exception&) {
    document_.Fail(Invalid("the JSON is damaged or cut off at byte ", position));
    return false;
  }

 private:
  bool Open(Value::Kind kind) {
    if (open_.size() == kMaxImportNesting) {
      document_.Fail(Invalid("it is nested more than ", kMaxImportNesting, " deep"));
    }
    open_.push_back(document_.NewContainer(kind));
    return document_.status().ok();
  }

  bool Close() {
    const Value container = open_.back();
    open_.pop_back();
    return Add(container);
  }

  bool Add(Value value) {
    open_.empty() ? document_.SetRoot(value) : document_.Append(open_.back(), {&value, 1});
    return document_.status().ok();
  }

  Document& document_;
  std::vector<Value> open_;
};

}  // namespace

std::span<const Value> Document::Contents(Value value, Value::Kind kind) {
  if (value.kind != kind || !status_.ok()) return {};
  constexpr size_t kWorkPerValue = 64;
  const std::vector<Value>& items = containers_[value.bits].items;
  work_ += items.size();
  if (work_ <= kWorkPerValue * values_ + 1'000'000) return items;
  Fail(Invalid("it refers to the same parts far more often than a real recording does"));
  return {};
}

std::span<const Value> Document::Items(Value list) { return Contents(list, Value::kList); }

Value Document::Get(Value dict, std::string_view key) {
  const std::span<const Value> items = Contents(dict, Value::kDict);
  for (size_t end = items.size(); end >= 2; end -= 2) {
    if (TextOf(items[end - 2]) == key) return items[end - 1];
  }
  return {};
}

std::string_view Document::TextOf(Value value) const {
  return value.kind == Value::kText ? std::string_view(texts_[value.bits]) : std::string_view();
}

std::optional<int64_t> Document::IntegerOf(Value value) {
  return value.kind == Value::kInteger ? std::optional(value.bits) : std::nullopt;
}

std::optional<double> Document::NumberOf(Value value) {
  if (value.kind == Value::kReal) return std::bit_cast<double>(value.bits);
  if (value.kind == Value::kInteger) return static_cast<double>(value.bits);
  return std::nullopt;
}

Value Document::NewText(std::string_view text) {
  text = text.substr(0, internal::trace::kMaxTextBytes);
  if (const auto known = text_indices_.find(text); known != text_indices_.end()) {
    return {Value::kText, known->second};
  }
  const int64_t index = std::ssize(texts_);
  text_indices_[texts_.emplace_back(text)] = index;
  return {Value::kText, index};
}

Value Document::NewContainer(Value::Kind kind) {
  if (containers_.size() == kMaxImportContainers) {
    Fail(Invalid("it has over ", kMaxImportContainers, " lists and dicts; record fewer steps"));
  }
  containers_.emplace_back();
  return {kind, std::ssize(containers_) - 1};
}

void Document::Append(Value container, std::span<const Value> items) {
  Container& target = containers_[container.bits];
  target.items.insert(target.items.end(), items.begin(), items.end());
  for (const Value item : items) {
    if (item.kind < Value::kList) continue;
    target.height = std::max(target.height, containers_[item.bits].height + 1);
  }
  if (target.height > kMaxImportNesting) {
    Fail(Invalid("it is nested more than ", kMaxImportNesting, " deep"));
  }
  values_ += items.size();
  if (values_ > kMaxImportValues) {
    Fail(Invalid("it has over ", kMaxImportValues, " values; record fewer steps"));
  }
}

absl::StatusOr<Document> ParseJson(std::string_view bytes) {
  Document document;
  JsonBuilder builder(document);
  nlohmann::json::sax_parse(bytes.begin(), bytes.end(), &builder);
  ALIQUOT_RETURN_IF_ERROR(document.status());
  return document;
}

}  // namespace aliquot::tools::trace
