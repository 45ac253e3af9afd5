// Convolutions in float32, by direct.h or oneDNN, and matrix products by product.h, behind one
// interface. The differences between oneDNN's versions stay in onednn.cc.
#pragma once

#include <memory>

#include "kernels/simd.h"
#include "ops/prepare/window.h"

namespace aliquot::ops::dnn {

using ops::BlockSize;
// The columns in a panel of the weights of a product; 0 if they are not worth packing.
int64_t PanelWidth();

// How the operands lie in memory. b is BlockSize() and p is PanelWidth().
enum class Form : uint8_t {
  kPlainConv,       // Plain images; weights [O, I/groups, k...].
  kTransposedConv,  // Plain images; weights [I, O/groups, k...].
  kBlockedConv,     // Blocked images; weights [O/b, I/groups/b, h, w, b inputs, b outputs].
  kFirstConv,       // Plain source, blocked destination; weights [O/b, h, w, I, b].
  kDepthwiseConv,   // Blocked images; weights [C/b, h, w, b].
  kProduct,         // [batch, M, K] by [batch, K, N].
  kPackedProduct,   // [M, K] by weights [N/p, K rounded up to b, p].
};

struct Problem {
  Form form{};
  int64_t batch = 1;
  int64_t inputs = 0;   // Channels, or K.
  int64_t outputs = 0;  // Channels, or N.
  Ints size;            // The spatial size of the source, or {M}.
  int64_t groups = 1;
  Window window;
  bool has_bias = false;
  bool accumulates = false;  // Adds what the destination holds, before the activation.
  Activation activation;

  auto operator<=>(const Problem&) const = default;
};

// Whether a problem may end in this activation.
bool CanFuse(Activation activation);

// Immutable and thread-safe. Both methods throw if oneDNN fails.
class Primitive {
 public:
  // For the calling thread's number of OpenMP threads. Equal convolutions of a model share one.
  static std::shared_ptr<const Primitive> For(const Problem& problem);

  virtual ~Primitive() = default;
  virtual size_t scratch_bytes() const = 0;
  virtual void Run(const float* source, const float* weights, const float* bias, float* destination,
                   std::byte* scratch) const = 0;
};

// States the output and the scratch of a node whose inputs are a source, weights, and optionally a
// bias and a residual that is added in place, and gives its kernel. The caller has checked the
// source and the weights.
absl::StatusOr<Kernel> PreparePrimitive(PrepareContext& node, Problem problem, const Shape& output);

}  // namespace aliquot::ops::dnn
