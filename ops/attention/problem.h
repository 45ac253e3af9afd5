// The sizes and strides of one node of attention.h, and the loops that compute it.
#pragma once

#include <algorithm>

#include <absl/container/inlined_vector.h>

#include "aliquot/runtime/kernel.h"
#include "ops/attention/attention.h"

namespace aliquot::ops::attention {

// An input as [batch, heads, positions, last]. Strides count elements, and are 0 where it repeats.
struct Strided {
  int input = -1;  // Negative if there is none.
  std::array<int64_t, 4> sizes{}, strides{};
  DType dtype = DType::kFloat32;  // Keys and values may also be floats of 16 bits.
  int64_t part = -1;              // As kPartOf. If it is one, only the heads' stride holds.

  int64_t At(int64_t sample, int64_t head, int64_t position) const {
    return sample * strides[0] + head * strides[1] + position * strides[2];
  }
};

struct Condition {
  Test test;
  Strided a, b;
};

struct Problem {
  struct Part {
    Strided keys, values;
  };

  int64_t batch() const { return queries.sizes[0]; }
  int64_t heads() const { return queries.sizes[1]; }
  int64_t query_count() const { return queries.sizes[2]; }
  int64_t width() const { return queries.sizes[3]; }
  int64_t value_width() const { return result.sizes[3]; }
  // Whether some keys or values may have to be widened or gathered before they are read.
  bool gathers() const {
    const auto is_plain = [](const Strided& x) { return x.dtype == DType::kFloat32 && x.part < 0; };
    return !std::ranges::all_of(
        parts, [&](const Part& part) { return is_plain(part.keys) && is_plain(part.values); });
  }

  Strided queries, result, bias, sinks;
  std::array<Part, 2> parts;  // The past, which may be empty, and the new.
  int64_t key_count = 0;      // Of both, as far as the mask reaches.
  int64_t group = 1;          // The heads of queries that share a head of keys.
  absl::InlinedVector<Condition, 2> conditions;
  float scale = 1;
  float softcap = 0;
  float fill = 0;  // What a failed condition adds to the score, or puts in its place.
  bool fill_replaces = false;
  bool bias_first = false;
  // Without these, the weights of a query are NaN if no key counts, or if a score is NaN.
  bool zero_if_no_key = false;
  bool zero_if_undefined = false;
};

// The scratch of one thread, and the work on the step's threads. Neither holds more than a block of
// scores at a time.
size_t ScratchBytes(const Problem& problem);
absl::Status Attend(const Problem& problem, KernelContext& context, float* result);

// How far kScoresOp goes, numbered as ONNX's qk_matmul_output_mode.
enum Stage : uint8_t { kProducts, kCapped, kMasked, kWeights };
void WriteScores(const Problem& problem, Stage stage, KernelContext& context, float* scores);

}  // namespace aliquot::ops::attention
