// _Attention: softmax(scale * q k' + mask) v, which reads its operands where they lie.
//
// An operand is [batch, heads, positions, width] with its first three axes in any order, or
// [batch, positions, heads * width]. Keys and values may have fewer heads than the queries, and may
// come in two parts, the past and the new, and in floats of 16 bits. The mask is a list of
// conditions, so that one that follows from positions is never written out.
#pragma once

#include <array>

#include "aliquot/runtime/attributes.h"

namespace aliquot::ops::attention {

inline constexpr char kOp[] = "_Attention";
// Takes the same inputs, and gives all the scores, as far as the attribute "stage".
inline constexpr char kScoresOp[] = "_AttentionScores";

enum Input : uint8_t {
  kQueries,
  kKeys,
  kValues,
  // Booleans that say which keys count, or floats to add. It broadcasts to
  // [batch, heads, queries, keys], but if it is short of keys the rest do not count.
  kMask,
  kPastKeys,
  kPastValues,
  // For each head, the score of one more key, whose value is zero. It broadcasts like the mask.
  kSinks,
  // From here on, two for each entry of the attribute "tests". They broadcast like the mask.
  kConditions,
};
inline constexpr int kMaxConditions = 8;

// A key counts if every condition holds. The first two take one tensor of booleans, and the others
// two of int64.
enum Test : uint8_t { kTrue, kFalse, kLess, kLessOrEqual, kEqual };

// The attribute with the permutation that brings each operand into the order above.
inline constexpr std::array<const char*, kConditions> kOrderOf = {
    "query_order", "key_order", "value_order", nullptr, "past_key_order", "past_value_order"};
// For the past keys and values: the part of the state for which the input only stands, or -1.
inline constexpr std::array<const char*, 2> kPartOf = {"past_key_part", "past_value_part"};
inline constexpr char kOutputOrder[] = "output_order";  // The one that is applied to the result.

// On a node that is still to be lowered: its past and present have this type, and the rest float32.
inline constexpr char kCacheType[] = "_cache_type";
// On such a node too: `is_causal` hides nothing from the last query.
inline constexpr char kLastSeesAll[] = "_last_sees_all";
// On RotaryEmbedding: the angles say how much of each head is turned.
inline constexpr char kAsFarAsAngles[] = "_as_far_as_angles";

}  // namespace aliquot::ops::attention
