#include "runtime/weights/graph_image.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "runtime/weights/constants.h"

namespace aliquot::internal {
namespace {

template <typename T>
concept IsPlainField = std::is_arithmetic_v<T> || std::is_enum_v<T>;

// Lists a struct's members, for writing and reading alike. A member that is added to one of them
// and not here keeps this from compiling.
template <typename T, typename Archive>
void VisitMembers(T& object, Archive& archive) {
  using Struct = std::remove_const_t<T>;
  const auto each = [&](auto&... members) { (archive.Field(members), ...); };
  if constexpr (std::is_same_v<Struct, TensorType>) {
    auto& [dtype, shape, layout] = object;
    each(dtype, shape, layout);
  } else if constexpr (std::is_same_v<Struct, Value>) {
    auto& [name, constant, type] = object;
    each(name, constant, type);
  } else if constexpr (std::is_same_v<Struct, Node>) {
    auto& [op, inputs, outputs, attributes, name, after, layout, bodies, origin] = object;
    each(op, inputs, outputs, attributes, name, after, layout, bodies, origin);
  } else if constexpr (std::is_same_v<Struct, GraphInput>) {
    auto& [value, dtype, shape, dim_names, fallback] = object;
    each(value, dtype, shape, dim_names, fallback);
  } else if constexpr (std::is_same_v<Struct, DeclaredOutput>) {
    auto& [name, dtype, shape, dim_names] = object;
    each(name, dtype, shape, dim_names);
  } else if constexpr (std::is_same_v<Struct, Graph>) {
    auto& [values, nodes, inputs, outputs, declared_outputs, metadata] = object;
    each(values, nodes, inputs, outputs, declared_outputs, metadata);
  } else {
    auto& [graph, outputs, metadata, folded_defaults, narrowed_bytes, mapped_bytes, mapping] =
        object;
    each(graph, outputs, metadata, folded_defaults, narrowed_bytes);
  }
}

class ImageWriter {
 public:
  template <typename T>
  void Field(const T& field) {
    if constexpr (IsPlainField<T>) {
      image.index.append(reinterpret_cast<const char*>(&field), sizeof field);
    } else if constexpr (std::is_aggregate_v<T>) {
      VisitMembers(field, *this);
    } else {
      Field(static_cast<uint64_t>(std::distance(field.begin(), field.end())));
      for (const auto& element : field) Field(element);
    }
  }
  template <typename T>
  void Field(const std::optional<T>& field) {
    Field(field.has_value());
    if (field) Field(*field);
  }
  void Field(const std::string& text) {
    Field(uint64_t{text.size()});
    image.index += text;
  }
  void Field(const std::shared_ptr<const Graph>& body) {
    Field(body != nullptr);
    if (body) Field(*body);
  }
  void Field(const Metadata::value_type& entry) {
    Field(entry.first);
    Field(entry.second);
  }
  void Field(const Attributes::Entry& entry) {
    Field(entry.first);
    Field(static_cast<uint8_t>(entry.second.index()));
    std::visit([this](const auto& value) { Field(value); }, entry.second);
  }
  void Field(const Tensor& tensor) {
    Field(static_cast<bool>(tensor));
    if (!tensor) return;
    Field(tensor.dtype());
    Field(tensor.shape());
    Field(Place(tensor));
  }

  // Its offset in the data, where it is added if it is new.
  uint64_t Place(const Tensor& tensor) {
    const auto [entry, is_new] = offsets_.try_emplace({tensor.raw(), tensor.bytes()});
    if (is_new && tensor.bytes() > 0) {
      entry->second = RoundUp(image.data_bytes, kAlignment);
      image.pieces.push_back({entry->second, &tensor});
      image.data_bytes = entry->second + tensor.bytes();
    }
    return entry->second;
  }

  GraphImage image;

 private:
  std::map<std::pair<const std::byte*, size_t>, uint64_t> offsets_;
};

// Throws std::out_of_range on an index that no writer made.
class ImageReader {
 public:
  ImageReader(std::string_view index, std::span<const std::byte> data,
              std::shared_ptr<const void> owner)
      : index_(index), data_(data), owner_(std::move(owner)) {}

  template <typename T>
  void Field(T& field) {
    if constexpr (IsPlainField<T>) {
      Take(sizeof field).copy(reinterpret_cast<char*>(&field), sizeof field);
    } else if constexpr (std::is_aggregate_v<T>) {
      VisitMembers(field, *this);
    } else {
      field.resize(Count());
      for (auto& element : field) Field(element);
    }
  }
  template <typename T>
  void Field(std::optional<T>& field) {
    if (Next<uint8_t>() != 0) field = Next<T>();
  }
  void Field(std::string& text) { text = Take(Count()); }
  void Field(std::shared_ptr<const Graph>& body) {
    if (Next<uint8_t>() != 0) body = std::make_shared<const Graph>(Next<Graph>());
  }
  void Field(Metadata& metadata) {
    for (size_t left = Count(); left > 0; --left) Field(metadata[Next<std::string>()]);
  }
  void Field(Attributes& attributes) {
    for (size_t left = Count(); left > 0; --left) {
      const auto name = Next<std::string>();
      attributes.Set(name, NextAttribute<0>(Next<uint8_t>()));
    }
  }
  void Field(Tensor& tensor) {
    if (Next<uint8_t>() == 0) return;
    const auto dtype = Next<DType>();
    auto shape = Next<Shape>();
    const auto offset = Next<uint64_t>();
    Require(offset <= data_.size());
    absl::StatusOr<Tensor> borrowed =
        Tensor::Borrow(dtype, std::move(shape), data_.data() + offset, owner_);
    Require(borrowed.ok() && borrowed->bytes() <= data_.size() - offset);
    tensor = *std::move(borrowed);
  }

 private:
  static void Require(bool sound) {
    if (!sound) throw std::out_of_range("the index is damaged");
  }

  std::string_view Take(size_t bytes) {
    Require(bytes <= index_.size());
    return std::exchange(index_, index_.substr(bytes)).substr(0, bytes);
  }

  template <typename T>
  T Next() {
    T field{};  // NOLINT(bugprone-invalid-enum-default-initialization): it is overwritten.
    Field(field);
    return field;
  }

  size_t Count() {
    const auto count = Next<uint64_t>();
    Require(count <= index_.size());
    return count;
  }

  template <size_t kKind>
  Attribute NextAttribute(size_t kind) {
    if constexpr (kKind + 1 < std::variant_size_v<Attribute>) {
      if (kind != kKind) return NextAttribute<kKind + 1>(kind);
    }
    return Next<std::variant_alternative_t<kKind, Attribute>>();
  }

  std::string_view index_;
  const std::span<const std::byte> data_;
  const std::shared_ptr<const void> owner_;
};

}  // namespace

GraphImage EncodeGraph(const PackedGraph& packed) {
  ImageWriter writer;
  std::vector<const Tensor*> tensors = ConstantsInOrderOfUse(packed.graph);
  std::ranges::stable_partition(tensors, [](const Tensor* each) { return IsSmallConstant(*each); });
  for (const Tensor* tensor : tensors) writer.Place(*tensor);
  writer.Field(packed);
  return std::move(writer.image);
}

std::optional<PackedGraph> DecodeGraph(std::string_view index, std::span<const std::byte> data,
                                       std::shared_ptr<const void> owner) {
  ImageReader reader(index, data, std::move(owner));
  PackedGraph packed{.mapped_bytes = data.size()};
  try {
    reader.Field(packed);
  } catch (const std::out_of_range&) {
    return std::nullopt;
  }
  return packed;
}

}  // namespace aliquot::internal
