// The named parameters of a node.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "aliquot/scoped/tensor.h"

namespace aliquot {

using Ints = std::vector<int64_t>;
using Floats = std::vector<float>;
using Shapes = std::vector<Shape>;

// Flags and element types are integers.
using Attribute = std::variant<int64_t, float, std::string, Ints, Floats, Shapes, Tensor>;

class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes();
  Attributes(std::initializer_list<Entry> entries);
  Attributes(const Attributes&);
  Attributes(Attributes&&) noexcept;
  Attributes& operator=(const Attributes&);
  Attributes& operator=(Attributes&&) noexcept;
  ~Attributes();

  void Set(std::string_view name, Attribute value);
  void Erase(std::string_view name);
  const Attribute* Find(std::string_view name) const;  // Null if absent.

  // The attribute, or T() if it is absent or of another type. By the time that a kernel or a pass
  // sees a node, it has each attribute that its op declares, with the declared type.
  template <typename T>
  const T& Get(std::string_view name) const {
    static const T kAbsent{};
    const T* value = std::get_if<T>(Find(name));
    return value != nullptr ? *value : kAbsent;
  }

  // In order of name.
  std::vector<Entry>::const_iterator begin() const { return entries_.begin(); }
  std::vector<Entry>::const_iterator end() const { return entries_.end(); }

  // Tensors are compared by value.
  bool operator==(const Attributes& other) const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace aliquot
