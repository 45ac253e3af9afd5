// Weights of 4 bits, two to a byte with the first in the low half, and their kin of 8 bits.
// Products and lookups read them from the same panels, so a table that serves both is held once.
#include <algorithm>

#include "kernels/product/panels.h"
#include "ops/prepare/support.h"
#include "ops/product/linear.h"
#include "ops/quantized/codes.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kWordBytes = 4;
constexpr int64_t kMaxMatrixSide = int64_t{1} << 30;

// Gives each code of the last axis a byte. The importer puts it before each reader of int4 or
// uint4.
absl::StatusOr<Kernel> PrepareUnpackNibbles(PrepareContext& node) {
  Shape shape = node.input(0).shape;
  if (node.input(0).dtype != DType::kUint8 || shape.empty())
    return Invalid(node.input(0), " holds no 4-bit codes");
  shape.back() *= 2;
  const int sign = node.attribute<int64_t>("signed") != 0 ? 8 : 0;
  node.SetOutput(0, sign != 0 ? DType::kInt8 : DType::kUint8, shape);
  return [sign](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    std::byte* y = output->raw();
    for (const uint8_t both : context.input(0).values<uint8_t>()) {
      *y++ = static_cast<std::byte>(((both & 15) ^ sign) - sign);
      *y++ = static_cast<std::byte>(((both >> 4) ^ sign) - sign);
    }
    return absl::OkStatus();
  };
}

// The reverse, from a matrix whose rows it pads to whole words. Signed codes get 8 added.
absl::StatusOr<Kernel> PreparePackNibbles(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(0);
  if (!IsByte(dtype) || shape.rank() != 2) return Invalid(node.input(0), " is no matrix of codes");
  const int64_t length = shape[1], bytes = CeilDiv(length, narrow::kNibblesInWord) * kWordBytes;
  node.SetOutput(0, DType::kUint8, {shape[0], bytes});
  return [=, sign = dtype == DType::kInt8 ? 8 : 0](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    const auto* x = reinterpret_cast<const uint8_t*>(context.input(0).raw());
    uint8_t* y = output->data<uint8_t>();
    for (const uint8_t* const end = y + output->bytes(); y != end; x += length) {
      const auto code = [&](int64_t i) { return i < length ? (x[i] + sign) & 15 : 0; };
      for (int64_t i = 0; i < bytes; ++i) *y++ = code(2 * i) | code(2 * i + 1) << 4;
    }
    return absl::OkStatus();
  };
}

// Codes of [rows, 2 * bytes] as `bytes` to a row, of which `count` are meant.
ValueId UnpackRows(Expansion& to, ValueId packed, int64_t rows, int64_t count) {
  return to.Slice(to.Op("_UnpackNibbles", {to.Reshape(packed, {rows, -1})}), 1, 0, count);
}

// From [n, bytes], which is the transpose of a product's weights.
ValueId NibblesToPanels(Expansion& to, ValueId codes, int64_t n, int64_t bytes) {
  const int64_t words = CeilDiv(bytes, kWordBytes), spare = words * kWordBytes - bytes;
  if (spare > 0) codes = to.Op("Pad", {to.Reshape(codes, {n, bytes}), to.List({0, 0, 0, spare})});
  return ToPanels(to, codes, words, n, true, kWordBytes);
}

absl::Status MatMulNBits(Expansion& to) {
  PackedMatrix weights{.depth = to.TakeInt("K", 0),
                       .columns = to.TakeInt("N", 0),
                       .block = to.TakeInt("block_size", 0)};
  const int64_t k = weights.depth, n = weights.columns, block = weights.block,
                bits = to.TakeInt("bits", 4);
  weights.allows_16_bits = to.TakeInt("accuracy_level", 0) > 1;  // 1 asks for float32.
  if (to.TakeInt("weight_prepacked", 0) != 0)
    return Unsupported("'weight_prepacked' is not supported");
  if (std::min({k, n, block}) < 1 || std::max({k, n, block}) > kMaxMatrixSide || block % 2 != 0) {
    return Invalid("K, N and an even block_size must be from 1 to ", kMaxMatrixSide);
  }
  if (bits != 4 && bits != 8) return Unsupported("it has ", bits, " bits, not 4 or 8");
  if (to.has(4)) return Unsupported("'g_idx' is not supported");
  const int64_t blocks = CeilDiv(k, block);
  weights.nibbles = bits == 4;
  weights.codes = weights.nibbles ? NibblesToPanels(to, to[1], n, blocks * block / 2)
                                  : ToPanels(to, to[1], blocks * block, n, true);
  weights.scales = ToPanels(to, to[2], blocks, n, true);
  weights.zero = weights.nibbles ? 8 : 128;
  if (to.has(3)) {
    const Tensor given = to.at().constant(to[3]);
    if (!given) return Unsupported("the zero points must be constant");
    const bool is_packed = weights.nibbles && given.dtype() == DType::kUint8;
    weights.zeros =
        ToPanels(to, is_packed ? UnpackRows(to, to[3], n, blocks) : to[3], blocks, n, true);
  }
  return to.Finish(to.Plus(AddLinear(to, to[0], weights), to[5]));
}

// A constant, under the shape that any Reshape with constant sizes gives it.
struct StoredTable {
  ValueId value = kNoValue;
  Shape shape;
};

StoredTable StoredTableOf(Rewriter& at, ValueId value) {
  if (const Tensor constant = at.constant(value)) return {value, constant.shape()};
  const Node* reshape = at.Producer(value, "Reshape");
  if (reshape == nullptr || reshape->inputs.size() != 2) return {};
  const int64_t elements = at.constant(reshape->inputs[0]).elements();
  const Ints sizes = at.ints(reshape->inputs[1]).value_or(Ints());
  if (elements == 0 || sizes.size() != 2 || sizes[0] < 1 || elements % sizes[0] != 0 ||
      (sizes[1] != -1 && sizes[1] != elements / sizes[0])) {
    return {};
  }
  return {reshape->inputs[0], {sizes[0], elements / sizes[0]}};
}

ValueId GatherColumns(Expansion& to, ValueId panels, int64_t rows, int64_t columns,
                      int64_t unit = 1) {
  return to.Op("_GatherPanels", {panels, to[1]},
               {{"rows", rows}, {"columns", columns}, {"axis", 1}, {"unit", unit}});
}

absl::Status GatherBlockQuantized(Expansion& to) {
  Rewriter& at = to.at();
  const int64_t block = to.TakeInt("block_size", 128), bits = to.TakeInt("bits", 4);
  const Node* unpack = at.Producer(to[0], "_UnpackNibbles");  // Of int4 or uint4.
  const StoredTable table = StoredTableOf(at, unpack != nullptr ? unpack->inputs[0] : to[0]);
  if (table.value == kNoValue || table.shape.elements() == 0 ||
      at.constant(table.value).dtype() != DType::kUint8) {
    return Unsupported(
        "the data must be a constant of uint8, or of int4 or uint4 with an even last size");
  }
  if (bits != 4 && bits != 8) return Unsupported("it has ", bits, " bits, not 4 or 8");
  const int rank = table.shape.rank();
  ALIQUOT_ASSIGN_OR_RETURN(const int gathered, NormalizeAxis(to.TakeInt("gather_axis", 0), rank));
  ALIQUOT_ASSIGN_OR_RETURN(const int quantized,
                           NormalizeAxis(to.TakeInt("quantize_axis", 1), rank));
  if (gathered == quantized || block < 1) {
    return Unsupported(
        "'gather_axis' and 'quantize_axis' must differ, and 'block_size' be positive");
  }
  const bool nibbles = unpack != nullptr || bits == 4;
  const int64_t is_signed = unpack != nullptr ? unpack->attributes.Get<int64_t>("signed") : 0;
  const auto gather = [&](ValueId all) {
    return to.Op("Gather", {all, to[1]}, {{"axis", gathered}});
  };
  const auto unpacked = [&](ValueId codes) {
    return nibbles ? to.Op("_UnpackNibbles", {codes}, {{"signed", is_signed}}) : codes;
  };
  ValueId codes = kNoValue, scales = kNoValue;
  const int64_t n = table.shape[0], bytes = table.shape.back();
  if (rank == 2 && gathered == 0 && bytes % kWordBytes == 0) {
    const int64_t blocks = CeilDiv(nibbles ? 2 * bytes : bytes, block);
    codes =
        unpacked(nibbles ? GatherColumns(to, NibblesToPanels(to, table.value, n, bytes),
                                         bytes / kWordBytes, n, kWordBytes)
                         : GatherColumns(to, ToPanels(to, table.value, bytes, n, true), bytes, n));
    const StoredTable stored = StoredTableOf(at, to[2]);
    const ValueId all = stored.value != kNoValue ? stored.value : to[2];
    scales = GatherColumns(to, ToPanels(to, all, blocks, n, true), blocks, n);
  } else {
    const ValueId packed = unpack != nullptr ? unpack->inputs[0] : to[0];
    codes = gathered == rank - 1 ? gather(unpacked(packed)) : unpacked(gather(packed));
    scales = gather(to[2]);
  }
  const ValueId sizes = to.Op("Shape", {scales});
  ValueId zeros = kNoValue;
  if (to.has(3) && unpack == nullptr && nibbles) {
    zeros = to.Op("Slice", {unpacked(gather(to[3])), to.List({0}),
                            to.Op("Gather", {sizes, to.List({-1})}), to.List({-1})});
  } else if (to.has(3)) {
    zeros = gather(to[3]);
  } else if (unpack == nullptr) {
    zeros = to.Op("Expand", {to.Like(nibbles ? 8 : 128, codes), sizes});
  }
  const int64_t axis = quantized < gathered ? quantized : quantized - rank;
  return to.Finish(to.Op("DequantizeLinear", {codes, to.Cast(scales, DType::kFloat32), zeros},
                         {{"axis", axis}, {"block_size", block}}));
}

constexpr LoweringRule kNibbleRules[] = {
    {"com.microsoft.GatherBlockQuantized", {3, 4}, GatherBlockQuantized},
    {"com.microsoft.MatMulNBits", {3, 6}, MatMulNBits},
};

// A matrix of 4-bit constants that a DequantizeLinear widens, and the Casts and Transposes since.
struct DequantizedNibbles {
  static std::optional<DequantizedNibbles> Of(Rewriter& at, ValueId value) {
    DequantizedNibbles found;
    while (const Node* turn = at.Producer(value, "Transpose")) {
      if (turn->inputs.size() != 1) return std::nullopt;
      found.transposed ^= turn->attributes.Get<Ints>("perm") != Ints{0, 1};
      value = turn->inputs[0];
    }
    found.node = at.Producer(value, "DequantizeLinear");
    if (found.node == nullptr || found.node->inputs.size() < 2) return std::nullopt;
    found.unpack = at.Producer(found.node->inputs[0], "_UnpackNibbles");
    if (found.unpack == nullptr) return std::nullopt;
    found.shape = at.constant(found.unpack->inputs[0]).shape();
    if (found.shape.rank() != 2 || found.shape.elements() == 0) return std::nullopt;
    found.shape[1] *= 2;
    found.axis = found.node->attributes.Get<int64_t>("axis") & 1;
    found.block = found.node->attributes.Get<int64_t>("block_size");
    found.scales = found.node->inputs[1];
    // A float16 model's scales stay so.
    if (const Node* cast = at.Producer(found.scales, "Cast"); cast && cast->inputs.size() == 1) {
      if (IsHalf(at.constant(cast->inputs[0]).dtype())) found.scales = cast->inputs[0];
    }
    if (found.node->inputs.size() > 2) found.zeros = found.node->inputs[2];
    return at.constant(found.scales) ? std::optional(found) : std::nullopt;
  }

  const Node* node = nullptr;
  const Node* unpack = nullptr;
  bool transposed = false;
  Shape shape;  // As it is stored.
  int64_t axis = 0, block = 0;
  ValueId scales = kNoValue, zeros = kNoValue;
};

void MultiplyByNibbles(Expansion& to, const DequantizedNibbles& stored) {
  const int along = stored.transposed ? 1 : 0;  // The axis of the sums.
  const int64_t k = stored.shape[along], n = stored.shape[1 - along];
  const Shape scales = to.at().constant(stored.scales).shape();
  const bool is_blocked = stored.block > 0 && scales.elements() > 1;
  const int64_t block = is_blocked ? stored.block : CeilTo(k, 4 * narrow::kNibblesInWord);
  Shape expected = is_blocked ? stored.shape : Shape{n};
  if (is_blocked) expected[along] = CeilDiv(k, block);
  if (scales.elements() > 1 &&
      (scales != expected || stored.axis != (is_blocked ? along : 1 - along)))
    return;
  const auto terms = [&](ValueId value) {
    if (scales.elements() == 1) value = to.Op("Expand", {to.Reshape(value, {1}), to.List({n})});
    return ToPanels(to, value, CeilDiv(k, block), n, stored.transposed);
  };
  const float shift = stored.unpack->attributes.Get<int64_t>("signed") != 0 ? 8 : 0;
  PackedMatrix weights{.depth = k, .columns = n, .nibbles = true, .block = block, .zero = shift};
  weights.codes = to.at().Once(stored.unpack->inputs[0], {along}, [&] {
    const ValueId codes = stored.unpack->outputs[0];
    const ValueId packed =
        to.Op("_PackNibbles", {stored.transposed ? codes : to.Transpose(codes, {1, 0})});
    return NibblesToPanels(to, packed, n, CeilDiv(k, narrow::kNibblesInWord) * kWordBytes);
  });
  weights.scales = terms(stored.scales);
  if (stored.zeros != kNoValue) {
    const ValueId shifted =
        to.Plus(to.Cast(stored.zeros, DType::kInt32), to.Cast(to.Float(shift), DType::kInt32));
    weights.zeros = terms(to.Cast(shifted, DType::kUint8));
  }
  to.Yield(0, AddLinear(to, to[0], weights));
}

void GatherNibbles(Expansion& to, const DequantizedNibbles& stored) {
  if (stored.transposed || stored.axis != 1 || stored.block < 1 ||
      to.at().constant(stored.scales).shape().rank() != 2)
    return;
  const auto gather = [&](ValueId all) {
    return all != kNoValue ? to.Op("Gather", {all, to[1]}, {{"axis", 0}}) : all;
  };
  const int64_t n = stored.shape[0], bytes = stored.shape[1] / 2;
  ValueId codes = kNoValue;
  if (bytes % kWordBytes == 0) {  // As a product by its transpose would pack them.
    const ValueId panels = to.at().Once(stored.unpack->inputs[0], {1}, [&] {
      return NibblesToPanels(to, to.Op("_PackNibbles", {stored.unpack->outputs[0]}), n, bytes);
    });
    codes = GatherColumns(to, panels, bytes / kWordBytes, n, kWordBytes);
    if (stored.unpack->attributes.Get<int64_t>("signed") != 0)
      codes = to.Op("BitwiseXor", {codes, to.Like(0x88, codes)});
  } else {
    codes = gather(stored.unpack->inputs[0]);
  }
  codes = to.at().Add("_UnpackNibbles", {codes}, stored.unpack->attributes);
  to.Yield(0, to.Op("DequantizeLinear",
                    {codes, to.Cast(gather(stored.scales), DType::kFloat32), gather(stored.zeros)},
                    {{"axis", -1}, {"block_size", stored.block}}));
}

}  // namespace

// Any other reader of such a matrix gets it from codes of 8 bits.
void KeepNibblesPacked(Rewriter& at) {
  const Node& node = at.node();
  const bool gathers = node.op == "Gather" && node.attributes.Get<int64_t>("axis") == 0;
  if ((node.op != "MatMul" && !gathers) || node.inputs.size() != 2 || !node.after.empty() ||
      std::ranges::count(node.inputs, kNoValue) > 0) {
    return;
  }
  const std::optional<DequantizedNibbles> stored =
      DequantizedNibbles::Of(at, node.inputs[gathers ? 0 : 1]);
  if (!stored) return;
  Expansion to(at);
  (gathers ? GatherNibbles : MultiplyByNibbles)(to, *stored);
}

void RegisterNibbles() {
  RegisterOp(
      {.name = "_UnpackNibbles", .attributes = {{"signed", 0}}, .prepare = PrepareUnpackNibbles});
  RegisterOp({.name = "_PackNibbles", .prepare = PreparePackNibbles});
  RegisterLowerings(kNibbleRules);
}

}  // namespace aliquot::ops
