// How a pass adds _IntegerProduct, with its weights packed.
#pragma once

#include "ops/rewrite/lowering.h"

namespace aliquot::ops {

// The inputs of _IntegerProduct: rows of 8-bit codes, or the windows of a channels-last image, by
// 8-bit weights. It gives int32; with a scale, float32; and with kOutputZero, codes of that type.
enum IntegerOperand : uint8_t {
  kIntegerSource,
  kIntegerWeights,  // These three are the outputs of _PackIntegers.
  kIntegerColumns,
  kIntegerExcess,
  kIntegerSourceZero,
  kIntegerScale,  // These two have one element, or one for each column.
  kIntegerBias,
  kIntegerOutputZero,
  kIntegerOperands,
};

struct IntegerFactor {
  ValueId codes = kNoValue;
  ValueId zero = kNoValue;
};

// Each gives the product, as int32 unless there is a scale. The weights are constant, of the given
// shape, and have one zero point or one for each output channel.
ValueId AddIntegerMatMul(Expansion& to, IntegerFactor x, IntegerFactor weights,
                         ValueId scale = kNoValue);
// Whether the node in hand, a convolution, has one group or is depthwise.
bool SuitsIntegerConv(Expansion& to, const Shape& weights);
// Takes the attributes of the node in hand.
ValueId AddIntegerConv(Expansion& to, IntegerFactor x, IntegerFactor weights, const Shape& shape,
                       ValueId scale = kNoValue, ValueId bias = kNoValue);

// Notes on the Transposes around such a convolution, most of which a later pass removes.
inline constexpr const char* kToChannelsLast = "_to_channels_last";
inline constexpr const char* kToChannelsFirst = "_to_channels_first";

}  // namespace aliquot::ops
