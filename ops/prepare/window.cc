#include "ops/prepare/window.h"

#include <algorithm>

#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 30;  // So that products of two cannot overflow.

// A list of `count` numbers from `least` on, which are all `least` if it is not given.
absl::StatusOr<Ints> ReadList(const Attributes& attributes, const char* name, size_t count,
                              int64_t least) {
  const Ints& list = attributes.Get<Ints>(name);
  if (list.empty()) return Ints(count, least);
  if (list.size() != count)
    return Invalid("'", name, "' has ", list.size(), " values, not ", count);
  for (const int64_t value : list) {
    if (value < least || value > kMaxExtent) {
      return Invalid("'", name, "' has the value ", value, ", not from ", least, " to ",
                     kMaxExtent);
    }
  }
  return list;
}

absl::StatusOr<Window> ReadWindow(const Attributes& attributes, const Ints& input,
                                  const Ints& kernel) {
  const size_t rank = input.size();
  Window window;
  ALIQUOT_ASSIGN_OR_RETURN(window.kernel, ReadList(attributes, "kernel_shape", rank, 1));
  if (!kernel.empty()) {
    if (!attributes.Get<Ints>("kernel_shape").empty() && window.kernel != kernel) {
      return Invalid("'kernel_shape' differs from the shape of the weights");
    }
    window.kernel = kernel;
  }
  for (size_t axis = 0; axis < rank; ++axis) {
    if (std::max(input[axis], window.kernel[axis]) > kMaxExtent) {
      return Invalid("a spatial size is past the limit of ", kMaxExtent);
    }
  }
  ALIQUOT_ASSIGN_OR_RETURN(window.strides, ReadList(attributes, "strides", rank, 1));
  ALIQUOT_ASSIGN_OR_RETURN(window.dilations, ReadList(attributes, "dilations", rank, 1));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints pads, ReadList(attributes, "pads", 2 * rank, 0));
  window.pads_before.assign(pads.begin(), pads.begin() + std::ssize(input));
  window.pads_after.assign(pads.begin() + std::ssize(input), pads.end());

  const auto& mode = attributes.Get<std::string>("auto_pad");
  if (mode == "NOTSET" || mode.empty()) return window;
  if (mode != "VALID" && mode != "SAME_UPPER" && mode != "SAME_LOWER") {
    return Invalid("'auto_pad' is '", mode, "'");
  }
  if (std::ranges::max(pads) > 0) return Invalid("it has both 'pads' and 'auto_pad'");
  return window;
}

int64_t Reach(const Window& window, size_t axis) {
  return (window.kernel[axis] - 1) * window.dilations[axis] + 1;
}

void SharePadding(Window& window, size_t axis, int64_t total, bool more_after) {
  window.pads_before[axis] = std::max<int64_t>(more_after ? total / 2 : total - total / 2, 0);
  window.pads_after[axis] = total - window.pads_before[axis];
}

}  // namespace

Attributes WithWindowAttributes(Attributes attributes) {
  attributes.Set("auto_pad", "NOTSET");
  for (const char* name : {"dilations", "kernel_shape", "pads", "strides"}) {
    attributes.Set(name, Ints());
  }
  return attributes;
}

absl::StatusOr<Window> SlidingWindow(const Attributes& attributes, const Ints& input,
                                     const Ints& kernel) {
  ALIQUOT_ASSIGN_OR_RETURN(Window window, ReadWindow(attributes, input, kernel));
  const auto& mode = attributes.Get<std::string>("auto_pad");
  const bool rounds_up = attributes.Get<int64_t>("ceil_mode") != 0 && mode != "VALID";
  for (size_t axis = 0; axis < input.size(); ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t reach = Reach(window, axis);
    if (mode.starts_with("SAME")) {
      const int64_t needed = (CeilDiv(input[axis], stride) - 1) * stride + reach;
      SharePadding(window, axis, std::max<int64_t>(needed - input[axis], 0), mode == "SAME_UPPER");
    }
    const int64_t end = window.pads_before[axis] + input[axis];
    const int64_t room = end + window.pads_after[axis] - reach + (rounds_up ? stride - 1 : 0);
    if (room < 0) {
      return Invalid("the window spans ", reach, ", but spatial axis ", axis, " has only ",
                     end + window.pads_after[axis], " with its padding");
    }
    const bool last_starts_outside = rounds_up && room / stride * stride >= end;
    window.output.push_back(room / stride + (last_starts_outside ? 0 : 1));
  }
  return window;
}

absl::StatusOr<Window> TransposedWindow(const Attributes& attributes, const Ints& input,
                                        const Ints& kernel) {
  ALIQUOT_ASSIGN_OR_RETURN(Window window, ReadWindow(attributes, input, kernel));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints extra,
                           ReadList(attributes, "output_padding", input.size(), 0));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints asked, ReadList(attributes, "output_shape", input.size(), 0));
  const auto& mode = attributes.Get<std::string>("auto_pad");
  const bool has_shape = !attributes.Get<Ints>("output_shape").empty();
  for (size_t axis = 0; axis < input.size(); ++axis) {
    const int64_t full = (input[axis] - 1) * window.strides[axis] + Reach(window, axis);
    if (has_shape || mode.starts_with("SAME")) {
      const int64_t size = has_shape ? asked[axis] : input[axis] * window.strides[axis];
      SharePadding(window, axis, full + extra[axis] - size, mode == "SAME_UPPER");
    }
    window.pads_after[axis] -= extra[axis];
    window.output.push_back(full - window.pads_before[axis] - window.pads_after[axis]);
  }
  return window;
}

}  // namespace aliquot::ops
