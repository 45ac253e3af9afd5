// A GraphDef file as plain data, so that only graph_def.cc sees protobuf.
#pragma once

#include <string>
#include <vector>

#include "aliquot/runtime/attributes.h"
#include "runtime/formats/file.h"

namespace aliquot::internal {

inline constexpr size_t kMaxGraphDefBytes = (size_t{1} << 31) - 1;
// A constant that repeats its last value takes no room in the file, so such constants have a limit.
inline constexpr size_t kMaxRepeatedBytes = size_t{2} << 30;

struct NodeDef {
  std::string name;
  std::string op;
  std::vector<std::string> inputs;  // "node", "node:1" or "^node".
  // A type is a DType's number. A shape is a list of one, or of none if its rank is unknown. Empty
  // lists are left out, and so are TensorFlow's own notes, but for _scoped_allocator and
  // _forward_input.
  Attributes attributes;
  // Why an attribute could not be read. That is no error unless the node is needed.
  absl::Status fault;
};

struct GraphDef {
  std::vector<NodeDef> nodes;
  int producer = 0;  // The version of the format that wrote it.
};

absl::StatusOr<GraphDef> ReadGraphDef(const InputFile& file, bool is_text);

}  // namespace aliquot::internal
