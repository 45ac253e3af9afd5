#include "bindings/python/check/operand.h"

#include <algorithm>
#include <cstring>

#include <absl/hash/hash.h>

#include "aliquot/allocator/status.h"

namespace aliquot::python {
namespace {

constexpr size_t kImprintChunk = 1024;

// Hashes the elements as if they were packed, and calls `use` with the digest of each chunk of them
// and where that lies. Gathering short runs first is much faster than hashing each.
void ForEachDigest(const Elements& tensor, absl::FunctionRef<void(size_t, ByteOffsets)> use) {
  char gathered[kImprintChunk];
  size_t used = 0;
  ByteOffsets place;
  const auto digest = [&](const void* data) {
    use(absl::HashOf(absl::string_view(static_cast<const char*>(data), used)), place);
    used = 0;
  };
  tensor.ForEachRun([&](const std::byte* at, size_t bytes) {
    for (const std::byte* const end = at + bytes; at < end;) {
      const size_t count = std::min<size_t>(end - at, kImprintChunk - used);
      if (used == 0) place.begin = at - tensor.data();
      place.end = at + count - tensor.data();
      if (count < kImprintChunk) std::memcpy(gathered + used, at, count);
      used += count;
      if (used == kImprintChunk) digest(count < used ? gathered : static_cast<const void*>(at));
      at += count;
    }
  });
  if (used > 0) digest(gathered);
}

std::string ItemSuffix(int item) { return item < 0 ? "" : Text('[', item, ']'); }

}  // namespace

std::vector<Operand> Operand::All(std::span<const TorchTensor> tensors) {
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const TorchTensor& tensor : tensors) {
    const auto element = static_cast<int64_t>(tensor.type.bytes);
    if (tensor.offset * element >= std::ssize(tensor.storage)) continue;
    Elements elements(tensor.storage.data() + tensor.offset * element, tensor.type, tensor.sizes,
                      tensor.strides, element);
    if (elements.bytes() == 0 || elements.end() > std::to_address(tensor.storage.end())) continue;
    operands.push_back({tensor.argument, tensor.item, tensor.identity, tensor.storage,
                        tensor.shared, tensor.shared && tensor.requires_grad, std::move(elements)});
  }
  return operands;
}

std::string Operand::NameAsInput(const TorchSchema& schema) const {
  return Text("argument '", schema.arguments[argument].name, ItemSuffix(item), "'");
}

std::string Operand::NameAsResult(const TorchSchema& schema) const {
  return Text(schema.results.size() > 1 ? Text("result ", argument) : "the result",
              ItemSuffix(item));
}

std::optional<Elements> Operand::In(std::span<const std::byte> other_storage) const {
  if (elements.end() - storage.data() > std::ssize(other_storage)) return std::nullopt;
  return elements.At(other_storage.data() + (elements.data() - storage.data()));
}

void WeakOperand::IfAlive(absl::FunctionRef<void(const Elements&)> visit) const {
  auto in_storage = [&](std::span<const std::byte> storage) {
    if (const std::optional<Elements> elements = operand.In(storage)) visit(*elements);
  };
  weak->WithStorage(&in_storage, [](void* context, std::span<const std::byte> storage) {
    (*static_cast<decltype(in_storage)*>(context))(storage);
  });
}

Imprint::Imprint(const Elements& tensor) {
  if (tensor.bytes() <= kImprintChunk) {
    tensor.ForEachRun([&](const std::byte* run, size_t bytes) {
      copy_.append(reinterpret_cast<const char*>(run), bytes);
    });
    return;
  }
  digests_.reserve(tensor.bytes() / kImprintChunk + 1);
  ForEachDigest(tensor, [&](size_t digest, ByteOffsets) { digests_.push_back(digest); });
}

std::optional<ByteOffsets> Imprint::FindChange(const Elements& tensor) const {
  std::optional<ByteOffsets> change;
  size_t next = 0;
  if (digests_.empty()) {
    tensor.ForEachRun([&](const std::byte* run, size_t bytes) {
      if (const auto found = FindDifference(tensor, run, &copy_[next], bytes))
        Widen(change, *found);
      next += bytes;
    });
  } else {
    ForEachDigest(tensor, [&](size_t digest, ByteOffsets place) {
      if (digest != digests_[next++]) Widen(change, place);
    });
  }
  return change;
}

std::optional<ByteOffsets> FindDifference(const Elements& tensor, const std::byte* now,
                                          const void* then, size_t bytes) {
  if (std::memcmp(now, then, bytes) == 0) return std::nullopt;
  const auto* old = static_cast<const std::byte*>(then);
  ptrdiff_t begin = 0;
  auto end = static_cast<ptrdiff_t>(bytes);
  while (begin < end && now[begin] == old[begin]) ++begin;
  while (begin < end && now[end - 1] == old[end - 1]) --end;
  const ptrdiff_t offset = now - tensor.data();
  const auto mask = static_cast<ptrdiff_t>(tensor.type().bytes) - 1;
  return ByteOffsets{(offset + begin) & ~mask, (offset + end + mask) & ~mask};
}

}  // namespace aliquot::python
