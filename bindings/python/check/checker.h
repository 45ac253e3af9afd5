// The guard under a Python process's hosts, and the findings of all its checks. Thread-safe.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "aliquot/allocator/allocator.h"
#include "allocator/guard/inspector.h"
#include "bindings/python/check/elements.h"

namespace aliquot::python {

// A new guard over `upstream`, which is never destroyed. Forgets earlier findings.
Allocator& StartChecks(Allocator& upstream);

// Looks at every block, and says how many findings of this process nobody has taken.
size_t FinishChecks();

// Such as "train.py:12": where the thread is, outside installed packages if it can be. May be
// empty.
std::string LineInScript();

// Null unless checks are on. What it points to stays valid.
const internal::GuardInspector* Guard();

// A fault in a tensor. It prints as
//   KIND: bytes [0, 8) of NAME (float32[2], made at a.py:1) CAUSE; caught in OP at a.py:2
struct TensorFault {
  std::string_view kind;
  const Elements& tensor;
  ByteOffsets bytes;
  std::string name;  // Such as "argument 'self'".
  std::string cause;
};

// Prints and keeps a finding at the thread's line, unless one just like it has been made there.
void Report(const TensorFault& fault, std::string_view op);

// Reports now any write just beside the tensor's block, or into it if it is freed.
void InspectBlock(const Elements& tensor, std::string_view op);

// How often this thread has reported, repeats included.
size_t ReportsOnThisThread();

// Looks at every block, and hands over the first 100 findings, which then no longer count and may
// be made again.
std::vector<std::string> TakeFindings();

// Between these, the thread's first finding goes to the caller alone. With `other_fill`, fresh
// memory holds a large number meanwhile, on every thread.
void BeginTrial(bool other_fill);
std::vector<std::string> EndTrial();

}  // namespace aliquot::python
