// What the PyTorch shim needs from the extension. Either may be called from any thread.
#pragma once

#include <cstddef>

namespace aliquot::python {

struct HostTable {
  // False while aliquot is not installed. Otherwise sets `block`, to null if there is no memory.
  bool (*allocate)(size_t bytes, void** block);
  // False for a foreign pointer, which is left alone.
  bool (*free)(void* block);
};

}  // namespace aliquot::python
