#include "runtime/weights/constants.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "scoped/storage.h"

namespace aliquot::internal {
namespace {

void CollectStorages(const Graph& graph, std::set<const Storage*>& storages) {
  const auto add = [&](const Tensor& tensor) {
    if (tensor) storages.insert(&Storage::Of(tensor));
  };
  for (const Value& value : graph.values) add(value.constant);
  for (const GraphInput& input : graph.inputs) add(input.fallback);
  for (const Node& node : graph.nodes) {
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* tensor = std::get_if<Tensor>(&attribute)) add(*tensor);
    }
    for (const auto& body : node.bodies) {
      if (body != nullptr) CollectStorages(*body, storages);
    }
  }
}

class ConstantMover {
 public:
  explicit ConstantMover(Allocator& allocator) : allocator_(allocator) {}

  absl::Status Move(Graph& graph) {
    for (Value& value : graph.values) ALIQUOT_RETURN_IF_ERROR(Move(value.constant));
    for (GraphInput& input : graph.inputs) ALIQUOT_RETURN_IF_ERROR(Move(input.fallback));
    for (Node& node : graph.nodes) {
      for (const auto& [name, attribute] : node.attributes) {
        if (!std::holds_alternative<Tensor>(attribute)) continue;
        Tensor tensor = std::get<Tensor>(attribute);
        ALIQUOT_RETURN_IF_ERROR(Move(tensor));
        node.attributes.Set(name, std::move(tensor));
      }
      for (std::shared_ptr<const Graph>& body : node.bodies) {
        const auto copy = std::make_shared<Graph>(*body);
        body = copy;
        ALIQUOT_RETURN_IF_ERROR(Move(*copy));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Move(Tensor& tensor) {
    if (tensor.bytes() == 0) return absl::OkStatus();
    Tensor& moved = moved_[{tensor.raw(), tensor.bytes(), tensor.dtype()}];
    if (!moved) {
      ALIQUOT_ASSIGN_OR_RETURN(moved, Tensor::Allocate(tensor.dtype(), tensor.shape(), allocator_));
      Drain(tensor, moved.raw());
    }
    ALIQUOT_ASSIGN_OR_RETURN(tensor, moved.Reshape(tensor.shape()));
    return absl::OkStatus();
  }

  // Copies a huge page at a time, and gives each back if nothing else can read it.
  static void Drain(Tensor& tensor, std::byte* to) {
    const bool exclusive = tensor.IsExclusive();
    for (size_t done = 0, bytes = 0; done < tensor.bytes(); done += bytes) {
      std::byte* const from = tensor.raw() + done;
      bytes = std::min(tensor.bytes() - done,
                       kHugePageBytes - reinterpret_cast<uintptr_t>(from) % kHugePageBytes);
      std::memcpy(to + done, from, bytes);
      if (exclusive && bytes == kHugePageBytes) PurgePages(from, bytes);
    }
  }

  Allocator& allocator_;
  std::map<std::tuple<const std::byte*, size_t, DType>, Tensor> moved_;
};

}  // namespace

size_t ConstantBytes(const Graph& graph) {
  std::set<const Storage*> storages;
  CollectStorages(graph, storages);
  size_t bytes = 0;
  for (const Storage* storage : storages) bytes += storage->bytes();
  return bytes;
}

bool HasConstantOnDevice(const Graph& graph) {
  std::set<const Storage*> storages;
  CollectStorages(graph, storages);
  return std::ranges::any_of(storages, &Storage::on_device);
}

absl::Status MoveConstants(Graph& graph, Allocator& allocator) {
  return ConstantMover(allocator).Move(graph);
}

}  // namespace aliquot::internal
