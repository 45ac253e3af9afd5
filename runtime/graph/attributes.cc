#include "aliquot/runtime/attributes.h"

#include <algorithm>
#include <cstring>

namespace aliquot {
namespace {

template <typename Entries>
auto Position(Entries& entries, std::string_view name) {
  return std::ranges::lower_bound(entries, name, {}, &Attributes::Entry::first);
}

template <typename T>
bool Same(const T& a, const T& b) {
  return a == b;
}

bool Same(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && a.bytes() == b.bytes() &&
         (a.bytes() == 0 || std::memcmp(a.raw(), b.raw(), a.bytes()) == 0);
}

}  // namespace

// Out of line, because a variant's special members are slow to compile.
Attributes::Attributes() = default;
Attributes::Attributes(const Attributes&) = default;
Attributes::Attributes(Attributes&&) noexcept = default;
Attributes& Attributes::operator=(const Attributes&) = default;
Attributes& Attributes::operator=(Attributes&&) noexcept = default;
Attributes::~Attributes() = default;

Attributes::Attributes(std::initializer_list<Entry> entries) {
  for (const auto& [name, value] : entries) Set(name, value);
}

void Attributes::Set(std::string_view name, Attribute value) {
  const auto at = Position(entries_, name);
  if (at != entries_.end() && at->first == name) {
    at->second = std::move(value);
  } else {
    entries_.emplace(at, name, std::move(value));
  }
}

void Attributes::Erase(std::string_view name) {
  if (Find(name) != nullptr) entries_.erase(Position(entries_, name));
}

const Attribute* Attributes::Find(std::string_view name) const {
  const auto at = Position(entries_, name);
  return at != entries_.end() && at->first == name ? &at->second : nullptr;
}

bool Attributes::operator==(const Attributes& other) const {
  return std::ranges::equal(entries_, other.entries_, [](const Entry& a, const Entry& b) {
    const auto same = [&]<typename T>(const T& value) {
      return Same(value, std::get<T>(b.second));
    };
    return a.first == b.first && a.second.index() == b.second.index() && std::visit(same, a.second);
  });
}

}  // namespace aliquot
