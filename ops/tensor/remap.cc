#include "ops/tensor/remap.h"

#include <cstring>
#include <optional>

#include "ops/prepare/support.h"
#include "ops/tensor/chunks.h"

namespace aliquot::ops {
namespace {

// The sources of an axis's indices. Those of the run are not listed.
struct SourceTable {
  static int64_t EntriesOf(const AxisMap& map) { return map.size - (map.run_end - map.run_begin); }

  SourceTable(const AxisMap& map, int64_t* entries)
      : before(entries, map.run_begin),
        after(entries + map.run_begin, map.size - map.run_end),
        run_end(map.run_end),
        run_source(map.run_begin < run_end ? map.source(map.run_begin) : 0) {
    for (int64_t i = 0; i < std::ssize(before); ++i) before[i] = map.source(i);
    for (int64_t i = 0; i < std::ssize(after); ++i) after[i] = map.source(run_end + i);
  }

  int64_t operator[](int64_t index) const {
    if (index >= run_end) return after[index - run_end];
    return index < std::ssize(before) ? before[index] : run_source + index - std::ssize(before);
  }

  std::span<int64_t> before, after;
  int64_t run_end, run_source;
};

// A row is the last mapped axis and all that follow it.
class Remap {
 public:
  Remap(const std::vector<AxisMap>& maps, const Tensor& in, Tensor& out,
        std::span<const std::byte> fill, std::span<std::byte> scratch)
      : last_(maps.back()), in_(in), out_(out), fill_(fill), tables_(last_.axis + 1) {
    auto* entry = reinterpret_cast<int64_t*>(scratch.data());
    for (const AxisMap& map : maps) {
      tables_[map.axis].emplace(map, entry);
      entry += SourceTable::EntriesOf(map);
    }
    chunk_ = in.shape().elements(last_.axis + 1, in.shape().rank()) * SizeOf(in.dtype());
  }

  int64_t rows() const { return out_.shape().elements(0, last_.axis); }
  size_t row_bytes() const { return last_.size * chunk_; }

  void WriteRows(int64_t begin, int64_t end) const {
    int64_t previous = kOutside;
    for (int64_t row = begin; row < end; ++row) {
      std::byte* out = out_.raw() + row * row_bytes();
      const int64_t source = SourceRow(row);
      if (source == kOutside) {
        FillWith(fill_, {out, row_bytes()});
      } else if (source == previous) {
        std::memcpy(out, out - row_bytes(), row_bytes());
      } else {
        WriteRow(in_.raw() + source * in_.shape()[last_.axis] * chunk_, out);
      }
      previous = source;
    }
  }

 private:
  int64_t SourceRow(int64_t row) const {
    int64_t source = 0;
    int64_t stride = 1;
    for (int axis = last_.axis - 1; axis >= 0; --axis) {
      int64_t index = row % out_.shape()[axis];
      row /= out_.shape()[axis];
      if (const auto& table = tables_[axis]) index = (*table)[index];
      if (index == kOutside) return kOutside;
      source += index * stride;
      stride *= in_.shape()[axis];
    }
    return source;
  }

  void WriteRow(const std::byte* in, std::byte* out) const {
    const SourceTable& table = *tables_[last_.axis];
    const int64_t begin = last_.run_begin;
    const int64_t end = last_.run_end;
    SelectChunks(in, table.before, chunk_, out, fill_);
    if (begin < end) {
      std::memcpy(out + begin * chunk_, in + table.run_source * chunk_, (end - begin) * chunk_);
    }
    SelectChunks(in, table.after, chunk_, out + end * chunk_, fill_);
  }

  const AxisMap& last_;
  const Tensor& in_;
  Tensor& out_;
  std::span<const std::byte> fill_;
  absl::InlinedVector<std::optional<SourceTable>, 6> tables_;  // Absent for an axis that stays.
  size_t chunk_ = 0;
};

}  // namespace

absl::StatusOr<Kernel> PrepareRemap(PrepareContext& node, std::vector<AxisMap> maps, Tensor fill,
                                    int fill_input) {
  const TensorType& x = node.input(0);
  Shape shape = x.shape;
  for (const AxisMap& map : maps) shape[map.axis] = map.size;
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(x.dtype, shape));
  node.SetOutput(0, x.dtype, std::move(shape));
  if (maps.empty()) {
    node.SetView(0, 0);
    return Kernel();
  }
  size_t entries = 0;
  for (const AxisMap& map : maps) entries += bytes > 0 ? SourceTable::EntriesOf(map) : 0;
  node.SetScratchBytes(entries * sizeof(int64_t));
  if (fill_input >= 0 && !node.has_input(fill_input)) fill_input = -1;

  return Kernel([maps = std::move(maps), fill = std::move(fill),
                 fill_input](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const Tensor& value = fill_input >= 0 ? context.input(fill_input) : fill;
    const Remap remap(maps, context.input(0), *y, {value.raw(), value.bytes()}, context.scratch());
    ParallelFor(remap.rows(), remap.row_bytes() / sizeof(float),
                [&](int64_t begin, int64_t end) { remap.WriteRows(begin, end); });
    return absl::OkStatus();
  });
}

}  // namespace aliquot::ops
