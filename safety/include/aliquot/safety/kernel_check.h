// Holds one kernel to the aliasing that it declares. testing.h has the form for GoogleTest.
#pragma once

#include <string>
#include <vector>

#include "aliquot/runtime/kernel.h"

namespace aliquot {

// One call of a registered op. Distinct values and odd sizes show the most.
struct KernelSample {
  std::string op;
  std::vector<Tensor> inputs;  // Null for one that is left out. They are only read.
  Attributes attributes;
  int outputs = 1;
  int threads = 1;
};

struct KernelReport {
  std::vector<std::string> faults;  // Each says how the kernel was run, and what went wrong.
  std::vector<Forward> forwards;    // Those that were run, by the index of the input.
  int arrangements = 0;
};

// Runs the kernel with each input that it offers to overwrite, and with all of them; with one
// tensor given twice; and with empty tensors. It does each both aligned and as unaligned slices
// among watched bytes. Then it tries sizes just below and above the widths of vectors. Every run
// must write all of its outputs and nothing else, read nothing beside its inputs, take the forward
// that it is offered, and match the unaliased result bit for bit.
//
// Fails if the op refuses the sample itself. Variations of it that the op refuses are passed over.
absl::StatusOr<KernelReport> CheckKernel(const KernelSample& sample);

}  // namespace aliquot
