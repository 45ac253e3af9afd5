// A graph as bytes, for the weight cache: an index, and apart from it the data of the tensors. It
// is no stored format, and only the build that wrote it may read it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// A model's graph after the passes that need no shapes.
struct PackedGraph {
  Graph graph;
  // Not in the graph, of which every plan has a copy. The names are as they were before the passes.
  std::vector<DeclaredOutput> outputs;
  Metadata metadata;
  std::vector<DeclaredOutput>
      folded_defaults;  // Inputs of the file that the graph has as constants.
  size_t narrowed_bytes = 0;
  size_t mapped_bytes = 0;             // Not 0 if its tensors lie in the cache.
  std::span<const std::byte> mapping;  // The whole of that file.
};

struct GraphImage {
  struct Piece {
    size_t offset;  // In the data. They rise.
    const Tensor* tensor;
  };
  std::string index;
  // They point into the graph, and tensors that share bytes have one. The small ones come first,
  // which planning reads too, and then the rest in the order in which a step reads them.
  std::vector<Piece> pieces;
  size_t data_bytes = 0;
};
GraphImage EncodeGraph(const PackedGraph& packed);

// The tensors borrow `data`, which is aligned to kAlignment, and keep `owner`. Absent if the index
// leads out of either.
std::optional<PackedGraph> DecodeGraph(std::string_view index, std::span<const std::byte> data,
                                       std::shared_ptr<const void> owner);

}  // namespace aliquot::internal
