// A table that is both gathered from and multiplied by, as a language model's embeddings are, is
// held only as the product wants it. _GatherPanels then reads its entries from there.
#include <algorithm>
#include <cstring>
#include <map>

#include "aliquot/runtime/model.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"
#include "runtime/execute/step.h"
#include "runtime/formats/spill.h"

namespace aliquot::ops {
namespace {

// Input 0 is a matrix of `rows` by `columns`, as it is or as panels [panel, row, column] that may
// be padded. Each index picks a row or, if `axis` is 1, a column, which is the output's last axis.
// Where it picks columns, each element of the matrix may be `unit` neighbours.
absl::StatusOr<Kernel> PrepareGatherPanels(PrepareContext& node) {
  const TensorType& matrix = node.input(0);
  const TensorType& indices = node.input(1);
  if (indices.dtype != DType::kInt64 && indices.dtype != DType::kInt32) {
    return Invalid("the indices must be int32 or int64, not ", indices.dtype);
  }
  const int64_t rows = node.attribute<int64_t>("rows");
  const int64_t columns = node.attribute<int64_t>("columns");
  const bool picks_columns = node.attribute<int64_t>("axis") == 1;
  const int64_t unit = picks_columns ? node.attribute<int64_t>("unit") : 1;
  Shape panels = matrix.shape;
  if (panels.rank() == 2) panels.insert(panels.begin(), 1);
  if (panels.rank() != 3 || std::min({rows, columns, unit}) < 1 || panels[1] < rows ||
      panels[2] % unit != 0 || panels[0] * (panels[2] / unit) < columns) {
    return Invalid(matrix, " does not hold a matrix of ", Shape{rows, columns});
  }
  const Shape table = picks_columns ? Shape{columns, rows} : Shape{rows, columns};
  Shape shape = indices.shape;
  shape.push_back(table[1] * unit);
  node.SetOutput(0, matrix.dtype, std::move(shape));

  const int64_t width = panels[2] / unit;
  const int64_t panel = panels[1] * width;
  const int64_t size = static_cast<int64_t>(SizeOf(matrix.dtype)) * unit;
  const StridedCopy copy_column(matrix.dtype, {rows, unit}, {width * unit, 1});
  return [=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const auto* wide = context.input(1).data<int64_t>();
    const auto* narrow = context.input(1).data<int32_t>();
    const std::byte* in = context.input(0).raw();
    std::byte* out = y->raw();
    internal::WeightWindow* const window = internal::Step::WindowOf(context);
    const auto read = [&](int64_t first, int64_t count) {
      if (window != nullptr) window->Admit({in + first * size, static_cast<size_t>(count * size)});
      return in + first * size;
    };
    for (int64_t i = 0; i < context.input(1).elements(); ++i, out += table[1] * size) {
      int64_t index = wide != nullptr ? wide[i] : narrow[i];
      if (index < -table[0] || index >= table[0]) {
        return Invalid("the index ", index, " is out of range for axis 0 of ", table);
      }
      if (index < 0) index += table[0];
      if (picks_columns) {
        copy_column(read(index / width * panel, panel) + index % width * size, out);
        continue;
      }
      for (int64_t column = 0; column < columns; column += width) {
        std::memcpy(out + column * size, read(column / width * panel + index * width, width),
                    std::min(width, columns - column) * size);
      }
    }
    return absl::OkStatus();
  };
}

bool CutGatherPanels(CutContext& at) {
  return at.axis < at.input(1).rank() && at.CutInput(1, at.axis);
}

// It stops at the first difference, which for unrelated matrices is at once.
bool IsTransposeOf(const Tensor& matrix, const Tensor& table) {
  constexpr int64_t kBand = 64, kSlabBytes = 4 << 20;
  const int64_t entries = table.shape()[0], length = table.shape()[1];
  if (!matrix || matrix.dtype() != table.dtype() || matrix.shape() != Shape{length, entries}) {
    return false;
  }
  const auto size = static_cast<int64_t>(SizeOf(table.dtype()));
  const int64_t most_rows = std::max<int64_t>(kSlabBytes / std::max<int64_t>(entries * size, 1), 1);
  std::vector<std::byte> tile(kBand * std::min(most_rows, length) * size);
  for (int64_t row = 0; row < length; row += most_rows) {
    const int64_t rows = std::min(most_rows, length - row);
    bool same = true;
    for (int64_t begin = 0; same && begin < entries; begin += kBand) {
      const int64_t count = std::min(kBand, entries - begin);
      StridedCopy(table.dtype(), {count, rows}, {1, entries})(
          matrix.raw() + (row * entries + begin) * size, tile.data());
      for (int64_t i = 0; same && i < count; ++i) {
        same = std::memcmp(&tile[i * rows * size],
                           table.raw() + ((begin + i) * length + row) * size, rows * size) == 0;
      }
    }
    internal::Shed(matrix, row * entries * size, rows * entries * size);
    internal::Shed(table, 0, table.bytes());
    if (!same) return false;
  }
  return true;
}

// Whether the node is a Transpose that swaps the axes of a matrix, or else one that keeps them.
bool Transposes(const Node& node, bool swaps) {
  if (node.op != "Transpose" || node.inputs.size() != 1 || !node.after.empty()) return false;
  const Ints& order = node.attributes.Get<Ints>("perm");
  return swaps ? order.empty() || order == Ints{1, 0} : order == Ints{0, 1};
}

// The Cast or DequantizeLinear that makes this value of narrow weights, which HoldNarrowWeights has
// kept from being folded; otherwise null.
const Node* WidenerOf(const std::vector<Node>& nodes, const internal::GraphIndex& index,
                      ValueId value) {
  const Node* node = index.producer(value) >= 0 ? &nodes[index.producer(value)] : nullptr;
  const bool widens = node != nullptr && (node->op == "Cast" || node->op == "DequantizeLinear");
  return widens && !node->after.empty() && !node->inputs.empty() ? node : nullptr;
}

// So that a product and a Gather meet at the narrow table.
void TransposeBeforeWidening(Rewriter& at) {
  const bool is_turn = Transposes(at.node(), true) || Transposes(at.node(), false);
  const Node* widener =
      is_turn && at.input(0) != kNoValue ? WidenerOf(at.nodes(), at.index(), at.input(0)) : nullptr;
  if (widener == nullptr || at.constant(widener->inputs[0]).shape().rank() != 2 ||
      (widener->inputs.size() > 1 && at.constant(widener->inputs[1]).elements() != 1)) {
    return;
  }
  Node moved = *widener;
  moved.inputs[0] = at.Add("Transpose", {moved.inputs[0]}, at.node().attributes);
  moved.outputs = at.node().outputs;
  at.node() = std::move(moved);
}

}  // namespace

absl::Status GatherFromProducts(Graph& graph, const ModelOptions& /*options*/) {
  ALIQUOT_RETURN_IF_ERROR(Rewrite(graph, TransposeBeforeWidening));
  // Each constant that a product reads: the value that it reads, and whether that is transposed.
  std::map<ValueId, std::pair<ValueId, bool>> factors;
  const internal::GraphIndex index(graph);
  for (const Node& node : graph.nodes) {
    if (node.op != "MatMul" || node.inputs.size() != 2 || node.inputs[1] == kNoValue) continue;
    const Node* widener = WidenerOf(graph.nodes, index, node.inputs[1]);
    const ValueId factor = widener != nullptr ? widener->inputs[0] : node.inputs[1];
    ValueId source = factor;
    bool swapped = false;
    while (source != kNoValue && index.producer(source) >= 0) {
      const Node& producer = graph.nodes[index.producer(source)];
      if (Transposes(producer, true)) {
        swapped = !swapped;
      } else if (!Transposes(producer, false)) {
        break;
      }
      source = producer.inputs[0];
    }
    if (source != kNoValue && graph.values[source].constant) {
      factors.try_emplace(source, factor, swapped);
    }
  }
  if (factors.empty()) return absl::OkStatus();

  return Rewrite(graph, [&](Rewriter& at) {
    const Node& node = at.node();
    if (node.op != "Gather" || node.inputs.size() != 2 || at.input(1) == kNoValue ||
        node.attributes != Attributes{{"axis", 0}}) {
      return;
    }
    // Rows of a narrow table are widened once they are picked.
    const Node* widener =
        at.input(0) != kNoValue ? WidenerOf(at.nodes(), at.index(), at.input(0)) : nullptr;
    const ValueId source =
        widener != nullptr && widener->op == "Cast" ? widener->inputs[0] : at.input(0);
    const Tensor table = at.constant(source);
    if (table.shape().rank() != 2 || table.bytes() == 0) return;
    if (!factors.contains(source)) {
      // Some exporters write the table a second time, transposed.
      const auto twin = std::ranges::find_if(factors, [&](const auto& entry) {
        return IsTransposeOf(at.constant(entry.first), table);
      });
      if (twin == factors.end()) return;
      factors[source] = {twin->second.first, !twin->second.second};
    }
    const auto [matrix, swapped] = factors[source];
    const Attributes sizes = {{"rows", table.shape()[swapped ? 1 : 0]},
                              {"columns", table.shape()[swapped ? 0 : 1]},
                              {"axis", swapped ? 1 : 0}};
    if (source == at.input(0)) return at.Finish("_GatherPanels", {matrix, at.input(1)}, sizes);
    at.Finish("Cast", {at.Add("_GatherPanels", {matrix, at.input(1)}, sizes)}, {{"to", 1}});
  });
}

void RegisterTiedTables() {
  RegisterOp({.name = "_GatherPanels",
              .inputs = {2},
              .attributes = {{"rows", 0}, {"columns", 0}, {"axis", 0}, {"unit", 1}},
              .prepare = PrepareGatherPanels,
              .cut = CutGatherPanels,
              .parted_inputs = {0}});
}

}  // namespace aliquot::ops
