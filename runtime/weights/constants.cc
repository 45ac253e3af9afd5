#include "runtime/weights/constants.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "runtime/formats/spill.h"
#include "scoped/storage.h"

namespace aliquot::internal {
namespace {

void CollectConstants(const Graph& graph, std::vector<const Tensor*>& tensors) {
  const auto add = [&](const Tensor& tensor) {
    if (tensor) tensors.push_back(&tensor);
  };
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      // A graph that was made by hand may not have been checked yet.
      if (input >= 0 && input < std::ssize(graph.values)) add(graph.values[input].constant);
    }
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* tensor = std::get_if<Tensor>(&attribute)) add(*tensor);
    }
    for (const auto& body : node.bodies) {
      if (body != nullptr) CollectConstants(*body, tensors);
    }
  }
  for (const Value& value : graph.values) add(value.constant);
  for (const GraphInput& input : graph.inputs) add(input.fallback);
}

class ConstantMover {
 public:
  ConstantMover(Allocator& allocator, bool (*is_to_move)(const Tensor&))
      : allocator_(allocator), is_to_move_(is_to_move) {}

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
    if (!is_to_move_(tensor)) return absl::OkStatus();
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
    ForEachSlab(tensor, [&](size_t offset, size_t bytes) {
      std::memcpy(to + offset, tensor.raw() + offset, bytes);
      if (exclusive && bytes == kHugePageBytes) PurgePages(tensor.raw() + offset, bytes);
      return true;
    });
  }

  Allocator& allocator_;
  bool (*const is_to_move_)(const Tensor&);
  std::map<std::tuple<const std::byte*, size_t, DType>, Tensor> moved_;
};

}  // namespace

std::vector<const Tensor*> ConstantsInOrderOfUse(const Graph& graph) {
  std::vector<const Tensor*> tensors;
  CollectConstants(graph, tensors);
  return tensors;
}

size_t ConstantBytes(const Graph& graph) {
  std::set<const Storage*> storages;
  size_t bytes = 0;
  for (const Tensor* tensor : ConstantsInOrderOfUse(graph)) {
    const Storage& storage = Storage::Of(*tensor);
    if (storages.insert(&storage).second) bytes += storage.bytes();
  }
  return bytes;
}

bool HasConstantOnDevice(const Graph& graph) {
  return std::ranges::any_of(ConstantsInOrderOfUse(graph),
                             [](const Tensor* tensor) { return IsOnDevice(*tensor); });
}

absl::Status MoveConstants(Graph& graph, Allocator& allocator) {
  return ConstantMover(allocator, [](const Tensor& each) { return each.bytes() > 0; }).Move(graph);
}

absl::Status MoveSpilledConstants(Graph& graph) {
  return ConstantMover(DefaultAllocator(), IsSpilled).Move(graph);
}

}  // namespace aliquot::internal
