#include "ops/convolution/onednn.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>

#include <oneapi/dnnl/dnnl.hpp>

#include "allocator/system/fork_safe_mutex.h"
#include "kernels/convolution/tile.h"
#include "kernels/product/tile.h"
#include "kernels/threads.h"
#include "ops/convolution/direct.h"
#include "ops/convolution/safeguards.h"
#include "ops/elementwise/activation.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/product/product.h"
#include "runtime/graph/code_cache.h"

namespace aliquot::ops::dnn {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto kFloat = dnnl::memory::data_type::f32;
// What a primitive was measured to keep resident, before and after its code is generated.
constexpr size_t kDescribedBytes = size_t{16} << 10;
constexpr size_t kGeneratedBytes = size_t{96} << 10;

const dnnl::engine& Engine() {
  static const auto* const engine = [] {
    // oneDNN's own cache would keep a thousand primitives, whatever becomes of their models.
    dnnl::set_primitive_cache_capacity(0);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *engine;
}

// In the order of kArguments. The bias may be absent.
enum Operand : uint8_t { kSource, kWeights, kBias, kDestination, kOperands };
constexpr int kArguments[] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST};

struct Request {
  enum Kind : uint8_t { kConvolution, kDeconvolution } kind = kConvolution;
  std::array<Desc, kOperands> operands;
  Window window;
  dnnl::primitive_attr attributes;
};

// The two versions differ in this block alone.
#if DNNL_VERSION_MAJOR >= 3
Ints DimsOf(const Desc& desc) { return desc.get_dims(); }
void AppendEltwise(dnnl::post_ops& ops, dnnl::algorithm algorithm, float alpha, float beta) {
  ops.append_eltwise(algorithm, alpha, beta);
}
template <typename Op, typename... Arguments>
dnnl::primitive_desc Describe(const dnnl::primitive_attr& attributes,
                              const Arguments&... arguments) {
  return typename Op::primitive_desc(Engine(), arguments..., attributes, /*allow_empty=*/true);
}
#else
Ints DimsOf(const Desc& desc) { return desc.dims(); }
void AppendEltwise(dnnl::post_ops& ops, dnnl::algorithm algorithm, float alpha, float beta) {
  ops.append_eltwise(/*scale=*/1, algorithm, alpha, beta);
}
template <typename Op, typename... Arguments>
dnnl::primitive_desc Describe(const dnnl::primitive_attr& attributes,
                              const Arguments&... arguments) {
  return typename Op::primitive_desc(typename Op::desc(arguments...), attributes, Engine(),
                                     /*allow_empty=*/true);
}
#endif

// Null if oneDNN has no implementation.
dnnl::primitive_desc Describe(const Request& request) {
  const auto& [source, weights, bias, destination] = request.operands;
  const Window& window = request.window;
  Ints gaps = window.dilations;
  for (int64_t& gap : gaps) --gap;
  constexpr auto kInference = dnnl::prop_kind::forward_inference;
  if (request.kind == Request::kDeconvolution) {
    return Describe<dnnl::deconvolution_forward>(
        request.attributes, kInference, dnnl::algorithm::deconvolution_direct, source, weights,
        bias, destination, window.strides, gaps, window.pads_before, window.pads_after);
  }
  return Describe<dnnl::convolution_forward>(
      request.attributes, kInference, dnnl::algorithm::convolution_direct, source, weights, bias,
      destination, window.strides, gaps, window.pads_before, window.pads_after);
}

// A reference implementation is thousands of times slower than the others.
bool IsFast(const dnnl::primitive_desc& described) {
  return described && std::strstr(described.impl_info_str(), "ref") == nullptr;
}

Ints Joined(Ints front, const Ints& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Ints DenseStridesOf(const Ints& dims) {
  const Strides strides = DenseStrides(Shape(dims.begin(), dims.end()));
  return {strides.begin(), strides.end()};
}

Desc Dense(const Ints& dims) { return {dims, kFloat, DenseStridesOf(dims)}; }

// Without a window, that of a 1×1 convolution.
Request ConvolutionRequest(const Problem& problem, int64_t block) {
  const bool pointwise = problem.window.kernel.empty();
  Request request{.window = pointwise ? Window{{1, 1}, {1, 1}, {1, 1}, {0, 0}, {0, 0}, problem.size}
                                      : problem.window};
  const Ints source = Joined({problem.batch, problem.inputs}, problem.size);
  const Ints destination = Joined({problem.batch, problem.outputs}, request.window.output);
  const int64_t groups = problem.groups;
  const bool grouped = groups > 1;
  const Ints front = grouped ? Ints{groups} : Ints();
  const Ints weights = Joined(Joined(front, {problem.outputs / groups, problem.inputs / groups}),
                              request.window.kernel);
  const bool wide = block == 16;
  const Tag image = wide ? Tag::nChw16c : Tag::nChw8c;
  const Tag dense = wide ? Tag::OIhw16i16o : Tag::OIhw8i8o;
  const auto use = [&](Tag source_tag, Tag weights_tag, Tag destination_tag) {
    request.operands = {Desc(source, kFloat, source_tag), Desc(weights, kFloat, weights_tag),
                        Desc(), Desc(destination, kFloat, destination_tag)};
  };
  if (problem.form == Form::kBlockedConv) {
    use(image, !grouped ? dense : wide ? Tag::gOIhw16i16o : Tag::gOIhw8i8o, image);
  } else if (problem.form == Form::kFirstConv) {
    use(Tag::nchw, wide ? Tag::Ohwi16o : Tag::Ohwi8o, image);
  } else if (problem.form == Form::kDepthwiseConv) {
    use(image, wide ? Tag::Goihw16g : Tag::Goihw8g, image);
  } else {
    request.operands = {Dense(source), Dense(weights), Desc(), Dense(destination)};
  }
  if (problem.form == Form::kTransposedConv) {
    request.kind = Request::kDeconvolution;
    Ints stored = weights;
    std::swap(stored[front.size()], stored[front.size() + 1]);
    Ints strides = DenseStridesOf(stored);
    std::swap(strides[front.size()], strides[front.size() + 1]);
    request.operands[kWeights] = Desc(weights, kFloat, strides);
  }
  if (problem.has_bias) request.operands[kBias] = Dense({problem.outputs});
  return request;
}

Request RequestFor(const Problem& problem) {
  Request request = ConvolutionRequest(problem, BlockSize());
  dnnl::post_ops epilogue;
  if (problem.accumulates) epilogue.append_sum();
  const auto [function, alpha, beta] = problem.activation;
  if (function == Function::kSilu) {
    AppendEltwise(epilogue, dnnl::algorithm::eltwise_swish, 1, 0);
  } else if (function == Function::kClip && (alpha != 0 || beta != kInfinity)) {
    AppendEltwise(epilogue, dnnl::algorithm::eltwise_clip, alpha, beta);
  } else if (function != Function::kNone) {
    AppendEltwise(epilogue, dnnl::algorithm::eltwise_relu, alpha, 0);
  }
  request.attributes.set_post_ops(epilogue);
  request.attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return request;
}

class OneDnnPrimitive final : public GeneratedPrimitive {
 public:
  // If our layouts get no fast implementation, oneDNN picks its own, and the operands are reordered
  // through scratch in each run.
  explicit OneDnnPrimitive(const Problem& problem) : accumulates_(problem.accumulates) {
    Request request = RequestFor(problem);
    given_ = request.operands;
    described_ = Describe(request);
    if (!IsFast(described_)) {
      for (const Operand operand : {kSource, kWeights, kDestination}) {
        request.operands[operand] = Desc(DimsOf(given_[operand]), kFloat, Tag::any);
      }
      const dnnl::primitive_desc free_choice = Describe(request);
      if (free_choice && (IsFast(free_choice) || !described_)) described_ = free_choice;
    }
    if (!described_) throw std::runtime_error("oneDNN has no implementation for these sizes");
    wanted_ = {described_.src_desc(0), described_.weights_desc(0), given_[kBias],
               described_.dst_desc(0)};
    needs_alignment_ = std::strstr(described_.impl_info_str(), "sse41") != nullptr;
    scratchpad_ = described_.scratchpad_desc();
    scratch_bytes_ = scratchpad_.get_size();
    for (const Operand operand : {kSource, kWeights, kDestination}) {
      if (wanted_[operand] == given_[operand]) continue;
      staged_at_[operand] = RoundUp(scratch_bytes_, kAlignment);
      scratch_bytes_ = *staged_at_[operand] + wanted_[operand].get_size();
    }
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }
  size_t bytes() const override { return bytes_; }
  size_t ungenerated_bytes() const override {
    return kGeneratedBytes - std::min<size_t>(kGeneratedBytes, bytes_);
  }

  void Run(const float* source, const float* weights, const float* bias, float* destination,
           std::byte* scratch) const override {
    Generate();
    std::array<const float*, kOperands> addresses = {source, weights, bias, destination};
    if (!needs_alignment_) return Execute(addresses, scratch);
    // Its code for processors without AVX crashes on an operand that is not aligned to 16 bytes.
    std::array<std::optional<AlignedBytes>, kOperands> copies;
    for (const Operand operand : {kSource, kWeights, kBias, kDestination}) {
      if (reinterpret_cast<uintptr_t>(addresses[operand]) % 16 == 0) continue;
      const size_t bytes = given_[operand].get_size();
      addresses[operand] = static_cast<const float*>(
          std::memcpy(copies[operand].emplace(bytes).data(), addresses[operand], bytes));
    }
    Execute(addresses, scratch);
    if (!copies[kDestination]) return;
    std::memcpy(destination, addresses[kDestination], given_[kDestination].get_size());
  }

 private:
  void Execute(const std::array<const float*, kOperands>& addresses, std::byte* scratch) const {
    thread_local dnnl::stream stream(Engine());
    std::array<dnnl::memory, kOperands> given, used;
    std::array<dnnl_exec_arg_t, kOperands + 1> arguments{};
    int count = 0;
    for (const Operand operand : {kSource, kWeights, kBias, kDestination}) {
      if (addresses[operand] == nullptr) continue;
      used[operand] =
          dnnl::memory(given_[operand], Engine(), const_cast<float*>(addresses[operand]));
      if (staged_at_[operand]) {
        given[operand] = std::exchange(used[operand], dnnl::memory(wanted_[operand], Engine(),
                                                                   scratch + *staged_at_[operand]));
        if (stage_[operand]) stage_[operand].execute(stream, given[operand], used[operand]);
      }
      arguments[count++] = {kArguments[operand], used[operand].get()};
    }
    dnnl::memory scratchpad;
    if (scratch != nullptr && !scratchpad_.is_zero()) {
      scratchpad = dnnl::memory(scratchpad_, Engine(), scratch);
      arguments[count++] = {DNNL_ARG_SCRATCHPAD, scratchpad.get()};
    }
    dnnl::error::wrap_c_api(
        dnnl_primitive_execute(primitive_.get(), stream.get(), count, arguments.data()),
        "oneDNN could not run a primitive");
    if (unstage_) unstage_.execute(stream, used[kDestination], given[kDestination]);
  }

  // Put off until it is needed, since passes prepare many nodes that never run.
  void Generate() const {
    std::call_once(generated_, internal::CodeCache::Generate, [this] {
      // oneDNN has locks of its own, which a child must not inherit while they are held.
      static auto* const generating = new internal::ForkSafeMutex;
      const internal::Lock lock(*generating);
      CheckRoomForCode();
      primitive_ = dnnl::primitive(described_);
      bytes_ = kGeneratedBytes;
      for (const Operand operand : {kSource, kWeights, kDestination}) {
        if (!staged_at_[operand] || (operand == kDestination && !accumulates_)) continue;
        stage_[operand] = Reorder(given_[operand], wanted_[operand]);
      }
      if (staged_at_[kDestination]) unstage_ = Reorder(wanted_[kDestination], given_[kDestination]);
    });
  }

  dnnl::reorder Reorder(const Desc& from, const Desc& to) const {
    bytes_ += kDescribedBytes;
    return {dnnl::reorder::primitive_desc(Engine(), from, Engine(), to)};
  }

  const bool accumulates_;
  dnnl::primitive_desc described_;
  std::array<Desc, kOperands> given_, wanted_;
  Desc scratchpad_;
  std::array<std::optional<size_t>, kOperands> staged_at_;
  size_t scratch_bytes_ = 0;
  bool needs_alignment_ = false;
  mutable std::once_flag generated_;
  mutable dnnl::primitive primitive_;
  mutable std::array<dnnl::reorder, kOperands> stage_;
  mutable dnnl::reorder unstage_;
  mutable std::atomic<size_t> bytes_ = kDescribedBytes;
};

class ProductPrimitive final : public Primitive {
 public:
  explicit ProductPrimitive(const Problem& problem) {
    const int64_t m = problem.size[0], k = problem.inputs, n = problem.outputs;
    const bool packed = problem.form == Form::kPackedProduct;
    product_ = {.batch = problem.batch,
                .m = m,
                .k = k,
                .n = n,
                .a = {k, m * k},
                .b = {n, k * n},
                .y = {n, m * n},
                .panel_stride = packed ? RoundUp(k, BlockSize()) * PanelWidth() : 0,
                .accumulates = problem.accumulates,
                .activation = problem.activation};
  }

  size_t scratch_bytes() const override { return 0; }

  void Run(const float* source, const float* weights, const float* bias, float* destination,
           std::byte* /*scratch*/) const override {
    MultiplyMatrices(product_, source, weights, bias, destination);
  }

 private:
  MatrixProduct product_;
};

std::string CodeKey(const Problem& problem) {
  const auto [function, alpha, beta] = problem.activation;
  Ints numbers = {internal::TeamSize(),
                  static_cast<int64_t>(problem.form),
                  problem.batch,
                  problem.inputs,
                  problem.outputs,
                  problem.groups,
                  problem.has_bias,
                  problem.accumulates,
                  static_cast<int64_t>(function),
                  std::bit_cast<int32_t>(alpha),
                  std::bit_cast<int32_t>(beta)};
  const auto& [kernel, strides, dilations, pads_before, pads_after, output] = problem.window;
  for (const Ints* list :
       {&problem.size, &kernel, &strides, &dilations, &pads_before, &pads_after, &output}) {
    numbers.insert(numbers.end(), list->begin(), list->end());
  }
  return std::string("convolution")
      .append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
}

}  // namespace

int64_t PanelWidth() { return BlockSize() != 0 ? simd::kPanelWidth : 0; }

bool CanFuse(Activation activation) {
  return activation.function == Function::kClip || activation.function == Function::kLeakyRelu ||
         activation.function == Function::kSilu;
}

std::shared_ptr<const Primitive> Primitive::For(const Problem& problem) {
  if (problem.form == Form::kProduct || problem.form == Form::kPackedProduct) {
    return std::make_shared<ProductPrimitive>(problem);
  }
  if ((problem.form == Form::kBlockedConv || problem.form == Form::kFirstConv ||
       problem.form == Form::kDepthwiseConv) &&
      BlockSize() == simd::ConvolutionLanes()) {
    return DirectConvolution(problem);
  }
  return internal::CodeCache::Find<GeneratedPrimitive>(CodeKey(problem), [&] {
    return WithSafeguards(
        problem, [](const Problem& each) { return std::make_unique<OneDnnPrimitive>(each); });
  });
}

absl::StatusOr<Kernel> PreparePrimitive(PrepareContext& node, Problem problem,
                                        const Shape& output) {
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32));
  problem.has_bias = node.has_input(2);
  problem.accumulates = node.has_input(3);
  problem.activation = FusedActivation(node);
  if (problem.has_bias && node.input(2).shape.elements() != problem.outputs) {
    return Invalid("the bias has the shape ", node.input(2).shape, ", for ", problem.outputs,
                   " channels");
  }
  if (problem.accumulates && node.input(3).shape != output) {
    return Invalid("the residual has the shape ", node.input(3).shape, ", not ", output);
  }
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(DType::kFloat32, output));
  node.SetOutput(0, DType::kFloat32, output);
  if (bytes == 0) return Kernel();
  if (node.input(0).bytes() == 0) return Unsupported("the input ", node.input(0), " is empty");
  std::shared_ptr<const Primitive> primitive = Primitive::For(problem);
  node.SetScratchBytes(primitive->scratch_bytes());
  return [primitive = std::move(primitive)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
    const Tensor& residual = context.input(3);
    if (residual && residual.raw() != y->raw()) std::memcpy(y->raw(), residual.raw(), y->bytes());
    primitive->Run(context.input(0).data<float>(), context.input(1).data<float>(),
                   context.input(2).data<float>(), y->data<float>(), context.scratch().data());
    return absl::OkStatus();
  };
}

}  // namespace aliquot::ops::dnn
