// A plug-in execution provider for ONNX Runtime 1.23 and later. It takes a graph whole or leaves
// it, and runs the model's own file, so that ONNX Runtime can drop its copy of the weights.
#include <malloc.h>
#include <onnxruntime_c_api.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "aliquot/bindings/model.h"
#include "bindings/cores.h"

namespace {

constexpr uint32_t kApiVersion = 23;
constexpr const char* kName = "AliquotExecutionProvider";
constexpr const char* kThreadsEntry = "ep.aliquotexecutionprovider.threads";

const OrtApi* ort = nullptr;  // Set before any other function is called.

struct OrtFailure {
  OrtStatus* status;
};

void Check(OrtStatus* status) {
  if (status != nullptr) throw OrtFailure{status};
}

void Check(aliquot_status status) {
  if (status != ALIQUOT_OK)
    throw std::runtime_error(std::string("aliquot: ") + aliquot_last_error());
}

template <typename Function>
OrtStatus* Guarded(const Function& function) noexcept try {
  function();
  return nullptr;
} catch (const OrtFailure& failure) {
  return failure.status;
} catch (const std::exception& error) {
  return ort->CreateStatus(ORT_FAIL, error.what());
}

// From a pair of ONNX Runtime's functions that count and list.
template <typename Item, typename Owner, typename Count, typename List>
std::vector<const Item*> Listed(const Owner* owner, Count count, List list) {
  size_t size = 0;
  Check(count(owner, &size));
  std::vector<const Item*> items(size);
  Check(list(owner, items.data(), size));
  return items;
}

std::vector<std::string> NamesOf(const std::vector<const OrtValueInfo*>& values) {
  std::vector<std::string> names;
  for (const OrtValueInfo* value : values) {
    const char* name = nullptr;
    Check(ort->GetValueInfoName(value, &name));
    names.emplace_back(name);
  }
  return names;
}

// The one node that stands for a graph.
struct FusedModel : OrtNodeComputeInfo {
  FusedModel(std::string file, const OrtNode* node, int count)
      : OrtNodeComputeInfo{kApiVersion},
        path(std::move(file)),
        threads(count),
        inputs(NamesOf(Listed<OrtValueInfo>(node, ort->Node_GetNumInputs, ort->Node_GetInputs))),
        outputs(
            NamesOf(Listed<OrtValueInfo>(node, ort->Node_GetNumOutputs, ort->Node_GetOutputs))) {
    CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) {
      return Guarded([&] { *state = static_cast<FusedModel*>(self)->Load(); });
    };
    Compute = [](OrtNodeComputeInfo* self, void* state, OrtKernelContext* context) {
      return Guarded([&] {
        static_cast<FusedModel*>(self)->Run(static_cast<aliquot_model*>(state), context);
      });
    };
    ReleaseState = [](OrtNodeComputeInfo*, void* state) {
      aliquot_model_destroy(static_cast<aliquot_model*>(state));
    };
  }

  // By now ONNX Runtime has freed its weights.
  aliquot_model* Load() const {
    malloc_trim(0);
    const aliquot_model_options options = {.threads = threads};
    aliquot_model* model = nullptr;
    Check(aliquot_model_load(path.c_str(), &options, &model));
    return model;
  }

  void Run(const aliquot_model* model, OrtKernelContext* context) const {
    std::vector<std::vector<int64_t>> shapes(inputs.size());
    std::vector<aliquot_tensor> feeds;
    for (size_t i = 0; i < inputs.size(); ++i) feeds.push_back(FeedOf(context, i, shapes[i]));
    std::deque<std::vector<std::max_align_t>> zeros;
    FeedIgnoredInputs(model, feeds, zeros);
    aliquot_result* made = nullptr;
    Check(aliquot_model_run(model, feeds.data(), feeds.size(), nullptr, &made));
    const std::unique_ptr<aliquot_result, void (*)(aliquot_result*)> result(made,
                                                                            aliquot_result_destroy);
    size_t count = 0;
    const aliquot_tensor* const tensors = aliquot_result_outputs(made, &count);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto* tensor =
          std::ranges::find(tensors, tensors + count, outputs[i], &aliquot_tensor::name);
      if (tensor == tensors + count)
        throw std::runtime_error("aliquot: the model has no output " + outputs[i]);
      OrtValue* value = nullptr;
      void* data = nullptr;
      Check(ort->KernelContext_GetOutput(context, i, tensor->shape, tensor->rank, &value));
      Check(ort->GetTensorMutableData(value, &data));
      if (const size_t bytes = aliquot_tensor_bytes(tensor); bytes > 0)
        std::memcpy(data, tensor->data, bytes);
    }
  }

  aliquot_tensor FeedOf(OrtKernelContext* context, size_t index,
                        std::vector<int64_t>& shape) const {
    const OrtValue* value = nullptr;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    Check(ort->KernelContext_GetInput(context, index, &value));
    Check(ort->GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
        info, ort->ReleaseTensorTypeAndShapeInfo);
    ONNXTensorElementDataType type{};
    size_t rank = 0;
    const void* data = nullptr;
    Check(ort->GetTensorElementType(info, &type));
    Check(ort->GetDimensionsCount(info, &rank));
    shape.resize(rank);
    Check(ort->GetDimensions(info, shape.data(), rank));
    Check(ort->GetTensorData(value, &data));
    return {inputs[index].c_str(), static_cast<aliquot_type>(type), rank, shape.data(), data};
  }

  // ONNX Runtime does not pass on an input of which only the fixed shape is read.
  void FeedIgnoredInputs(const aliquot_model* model, std::vector<aliquot_tensor>& feeds,
                         std::deque<std::vector<std::max_align_t>>& zeros) const {
    size_t count = 0;
    const aliquot_port* const ports = aliquot_model_inputs(model, &count);
    for (const aliquot_port* port = ports; port != ports + count; ++port) {
      if (port->required == 0 || port->rank < 0 || std::ranges::count(inputs, port->name) > 0)
        continue;
      aliquot_tensor& feed = feeds.emplace_back(
          aliquot_tensor{port->name, port->type, static_cast<size_t>(port->rank), port->shape});
      feed.data =
          zeros.emplace_back(aliquot_tensor_bytes(&feed) / sizeof(std::max_align_t) + 1).data();
    }
  }

  const std::string path;
  const int threads;
  const std::vector<std::string> inputs, outputs;
};

struct Provider : OrtEp {
  explicit Provider(const OrtSessionOptions* options)
      : OrtEp{kApiVersion}, threads(ThreadsIn(options)) {
    GetName = [](const OrtEp*) noexcept { return kName; };
    GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* taken) noexcept {
      return Guarded([&] { static_cast<Provider*>(self)->Consider(graph, taken); });
    };
    Compile = [](OrtEp* self, const OrtGraph**, const OrtNode** nodes, size_t count,
                 OrtNodeComputeInfo** compiled, OrtNode**) noexcept {
      return Guarded([&] {
        const auto& provider = *static_cast<Provider*>(self);
        if (count != 1) throw std::runtime_error("aliquot: the graph was not fused whole");
        compiled[0] = new FusedModel(provider.path, nodes[0], provider.threads);
      });
    };
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, size_t count) noexcept {
      for (size_t i = 0; i < count; ++i) delete static_cast<FusedModel*>(compiled[i]);
    };
  }

  static int ThreadsIn(const OrtSessionOptions* options) {
    int is_given = 0;
    Check(ort->HasSessionConfigEntry(options, kThreadsEntry, &is_given));
    if (is_given == 0) return aliquot::internal::UsableCores();
    char text[32] = {};
    size_t size = sizeof text;
    Check(ort->GetSessionConfigEntry(options, kThreadsEntry, text, &size));
    int count = 0;
    if (*std::from_chars(text, text + size, count).ptr != '\0' || count < 1) {
      throw std::runtime_error(std::string("aliquot: 'threads' is '") + text +
                               "', not a positive number");
    }
    return count;
  }

  // A body is left for its graph to take. A model from bytes has no file.
  void Consider(const OrtGraph* graph, OrtEpGraphSupportInfo* taken) {
    const OrtNode* parent = nullptr;
    const char* file = nullptr;
    Check(ort->Graph_GetParentNode(graph, &parent));
    Check(ort->Graph_GetModelPath(graph, &file));
    const auto nodes = Listed<OrtNode>(graph, ort->Graph_GetNumNodes, ort->Graph_GetNodes);
    if (parent != nullptr || nodes.empty() || aliquot_model_check_ops(file) != ALIQUOT_OK) return;
    for (const OrtNode* node : nodes) {
      const char* owner = nullptr;
      Check(ort->Node_GetEpName(node, &owner));
      if (owner != nullptr && *owner != '\0') return;
    }
    path = file;
    const OrtNodeFusionOptions options = {kApiVersion, /*drop_constant_initializers=*/true};
    Check(ort->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(taken, nodes.data(), nodes.size(),
                                                             &options));
  }

  const int threads;
  std::string path;
};

OrtStatus* OfferCpu(OrtEpFactory* factory, const OrtHardwareDevice* const* devices, size_t count,
                    OrtEpDevice** offers, size_t room, size_t* offered) noexcept {
  *offered = 0;
  for (size_t i = 0; i < count && room > 0; ++i) {
    if (ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
    *offered = 1;
    return ort->GetEpApi()->CreateEpDevice(factory, devices[i], nullptr, nullptr, offers);
  }
  return nullptr;
}

OrtEpFactory MakeFactory() {
  OrtEpFactory factory{kApiVersion};
  factory.GetName = [](const OrtEpFactory*) noexcept { return kName; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept { return "aliquot"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return ALIQUOT_VERSION; };
  factory.GetSupportedDevices = OfferCpu;
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                        const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                        const OrtLogger*, OrtEp** provider) noexcept {
    return Guarded([&] { *provider = new Provider(options); });
  };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
    delete static_cast<Provider*>(provider);
  };
  factory.CreateDataTransfer = [](OrtEpFactory*,
                                  OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  return factory;
}

}  // namespace

extern "C" OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base,
                                        const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                        size_t room, size_t* count) {
  static OrtEpFactory factory = MakeFactory();
  ort = base->GetApi(kApiVersion);
  *count = std::min<size_t>(room, 1);
  std::fill_n(factories, *count, &factory);
  return nullptr;
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* /*factory*/) { return nullptr; }
