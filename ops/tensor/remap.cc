#include "ops/tensor/remap.h"

#include <cstring>

#include "ops/prepare/support.h"
#include "ops/tensor/chunks.h"

namespace aliquot::ops {
namespace {

// A row is the last mapped axis and all that follow it.
class Remap {
 public:
  Remap(const std::vector<AxisMap>& maps, const Tensor& in, Tensor& out,
        std::span<const std::byte> fill, std::span<std::byte> scratch)
      : last_(maps.back()), in_(in), out_(out), fill_(fill), tables_(last_.axis + 1) {
    auto* entry = reinterpret_cast<int64_t*>(scratch.data());
    for (const AxisMap& map : maps) {
      tables_[map.axis] = entry;
      for (int64_t i = 0; i < map.size; ++i) *entry++ = map.source(i);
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
      if (tables_[axis] != nullptr) index = tables_[axis][index];
      if (index == kOutside) return kOutside;
      source += index * stride;
      stride *= in_.shape()[axis];
    }
    return source;
  }

  void WriteRow(const std::byte* in, std::byte* out) const {
    const std::span<const int64_t> table(tables_[last_.axis], last_.size);
    const int64_t begin = last_.run_begin;
    const int64_t end = last_.run_end;
    SelectChunks(in, table.first(begin), chunk_, out, fill_);
    if (begin < end) {
      std::memcpy(out + begin * chunk_, in + table[begin] * chunk_, (end - begin) * chunk_);
    }
    SelectChunks(in, table.subspan(end), chunk_, out + end * chunk_, fill_);
  }

  const AxisMap& last_;
  const Tensor& in_;
  Tensor& out_;
  std::span<const std::byte> fill_;
  absl::InlinedVector<const int64_t*, 6> tables_;  // Null for an axis that stays.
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
  for (const AxisMap& map : maps) entries += bytes > 0 ? map.size : 0;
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
