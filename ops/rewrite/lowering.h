// For ops that have no kernel, and become several others at load.
//
//   absl::Status Mish(Expansion& to) {
//     return to.Finish(to.Op("Mul", {to[0], to.Op("Tanh", {to.Op("Softplus", {to[0]})})}));
//   }
//   constexpr LoweringRule kRules[] = {{"Mish", {1}, Mish}};
//   void RegisterMish() { RegisterLowerings(kRules); }
#pragma once

#include <initializer_list>
#include <span>

#include "aliquot/runtime/kernel.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {

// The nodes that take the place of the one in hand. Only constants have types yet, so shapes are
// computed by nodes too, which fold once they are known. The arguments need no destructors, which
// makes a long lowering several times quicker to compile than with Rewriter::Add.
class Expansion {
 public:
  using Values = std::initializer_list<ValueId>;
  using Numbers = std::initializer_list<int64_t>;
  using Flags = std::initializer_list<std::pair<const char*, int64_t>>;

  explicit Expansion(Rewriter& at)
      : at_(at), first_node_(at.graph().nodes.size()), first_value_(at.graph().values.size()) {}

  Rewriter& at() { return at_; }
  ValueId operator[](size_t input) const { return at_.input(input); }
  bool has(size_t input) const { return at_.input(input) != kNoValue; }
  bool wants(size_t output) const;  // Whether anything reads it.

  // As Rewriter::Take.
  int64_t TakeInt(const char* name, int64_t fallback);
  float TakeFloat(const char* name, float fallback);
  std::string TakeText(const char* name, const char* fallback);
  Ints TakeInts(const char* name);
  // Removes all that remain, for a node that passes them on.
  Attributes TakeAll();

  ValueId Op(const char* op, Values inputs, Flags flags = {});
  // The last of the new nodes, to which other attributes and outputs can be added.
  Node& last() { return at_.graph().nodes.back(); }
  ValueId AddOutput();

  ValueId List(Numbers values);  // A vector of int64.
  ValueId Int(int64_t value);    // A scalar.
  ValueId Float(float value);
  ValueId Like(float value, ValueId like) { return at_.AddScalar(value, like); }

  // These two pass `a` on if `b` is left out.
  ValueId Plus(ValueId a, ValueId b) { return b == kNoValue ? a : Op("Add", {a, b}); }
  ValueId Times(ValueId a, ValueId b) { return b == kNoValue ? a : Op("Mul", {a, b}); }

  ValueId Cast(ValueId value, DType dtype);
  ValueId Join(Values parts, int64_t axis = 0) { return Op("Concat", parts, {{"axis", axis}}); }
  ValueId Reshape(ValueId value, Numbers shape);  // 0 keeps a dimension.
  ValueId ReshapeTo(ValueId value, ValueId shape);
  ValueId Transpose(ValueId value, Numbers order);
  ValueId Unsqueeze(ValueId value, Numbers axes) { return Op("Unsqueeze", {value, List(axes)}); }
  ValueId Slice(ValueId value, int64_t axis, int64_t begin, int64_t end = INT64_MAX);
  ValueId Pick(ValueId value, int64_t axis, int64_t index);  // Drops the axis.
  ValueId Dim(ValueId value, int64_t axis);                  // As a vector of one.
  ValueId Iota(ValueId count);                               // From 0, in int64.

  // Makes `value` that output of the node in hand, and gives the name by which it now goes.
  ValueId Yield(size_t output, ValueId value);
  absl::Status Finish(ValueId value);  // The same for output 0.

 private:
  Rewriter& at_;
  const size_t first_node_;
  const size_t first_value_;
};

struct LoweringRule {
  std::string_view op;
  Arity inputs;
  absl::Status (*expand)(Expansion&);
};

// Called before any model is made; the rules must last. A rule applies unless a kernel bears its
// name, and may make ops that have rules. An attribute that it does not take is refused, and so is
// an output that is read but not yielded.
void RegisterLowerings(std::span<const LoweringRule> rules);

// The element type that an attribute numbers.
absl::StatusOr<DType> DTypeFromNumber(int64_t number);

}  // namespace aliquot::ops
