// aliquot._core: the hooks, scopes and the planner. `_core.pyi` gives the signatures.
#include "aliquot/allocator/plan/planner.h"
#include "allocator/system/byte_size.h"
#include "bindings/python/check/hosts.h"
#include "bindings/python/growing_scope.h"
#include "bindings/python/hooks.h"
#include "bindings/python/host_memory.h"
#include "bindings/python/job_tally.h"
#include "bindings/python/stacks.h"
#include "bindings/python/tensor_object.h"
#include "bindings/python/tracing/functions.h"
#include "bindings/whole_scope.h"

namespace aliquot::python {
namespace {

Object Install(PyObject* args) {
  PyObject* limit = nullptr;
  const char *trace = nullptr, *package = nullptr;
  int check = 0;
  Parse(args, "Oypy", &limit, &trace, &check, &package);
  HideFramesFrom(package);
  const absl::Status status = HostMemory::Get().Install(
      limit != Py_None ? ToInt(limit) : SIZE_MAX,
      *trace != '\0' ? std::optional<std::string>(trace) : std::nullopt, check != 0);
  if (!status.ok()) Raise(PyExc_OSError, std::string(status.message()).c_str());
  return None();
}

Object Uninstall(PyObject*) {
  const HostMemory::Ending ending = HostMemory::Get().Uninstall();
  return Build("(kO)", ending.faults, FromText(std::string(ending.trace.message())).get());
}

Object Stats(PyObject*) {
  const AllocatorStats stats = HostMemory::Get().Stats();
  return Build("(kkkkkkk)", stats.live_bytes, stats.held_bytes, stats.peak_live_bytes,
               stats.peak_held_bytes, stats.allocations, stats.releases, stats.failures);
}

Object Trim(PyObject*) { return Build("k", HostMemory::Get().Trim()); }

Object MarkStep(PyObject*) {
  HostMemory::Get().MarkStep();
  return None();
}

Object SetNumpyHook(PyObject* args) {
  PyObject* api = nullptr;
  int active = 0;
  Parse(args, "Op", &api, &active);
  HookNumpy(api, active != 0);
  return None();
}

Object HostTableAddress(PyObject*) {
  return Build("k", reinterpret_cast<uintptr_t>(&TheHostTable()));
}

// For `_runtime`, whose models count towards the limit and the trace.
Object HostOfModels(PyObject*) {
  ModelHost* host = HostMemory::Get().model_host();
  return host != nullptr ? Own(PyCapsule_New(host, ModelHost::kCapsule, nullptr)) : None();
}

Object ParseSize(PyObject* args) {
  const char* text = nullptr;
  Parse(args, "y", &text);
  const absl::StatusOr<size_t> bytes = internal::ParseBytes(text);
  return bytes.ok() ? Build("k", *bytes) : None();
}

Object FormatSize(PyObject* args) {
  double bytes = 0;
  Parse(args, "d", &bytes);
  return FromText(internal::FormatBytes(bytes));
}

Object MakeScope(PyObject* args) {
  const char* dtype = nullptr;
  PyObject *shapes = nullptr, *joined_shape = nullptr;
  int padded = 0;
  Parse(args, "sOpO", &dtype, &shapes, &padded, &joined_shape);
  internal::WholeScope scope =
      ValueOrRaise(internal::MakeWholeScope(ToDType(dtype), ToVector(shapes, ToShape), padded != 0,
                                            HostMemory::Get().InstalledOrDefault()));
  if (joined_shape != Py_None) {
    scope.joined = ValueOrRaise(scope.joined.Reshape(ToShape(joined_shape)));
  }
  return Build("(OO)", ToTuple(scope.fields, FromTensor).get(), FromTensor(scope.joined).get());
}

PlanGap ToGap(PyObject* tuple) {
  PlanGap gap;
  Parse(tuple, "llll", &gap.lower, &gap.upper, &gap.begin, &gap.end);
  return gap;
}

PlanBuffer ToBuffer(PyObject* tuple) {
  PlanBuffer buffer;
  PyObject *group = nullptr, *pin = nullptr, *gaps = nullptr;
  const char* id = nullptr;
  Parse(tuple, "llllOlOOs", &buffer.lower, &buffer.upper, &buffer.size, &buffer.alignment, &group,
        &buffer.group_offset, &pin, &gaps, &id);
  buffer.group = ToOptionalInt(group).value_or(-1);
  buffer.pinned_offset = ToOptionalInt(pin);
  buffer.gaps = ToVector(gaps, ToGap);
  buffer.id = id;
  return buffer;
}

Object MakePlan(PyObject* args) {
  PyObject *list = nullptr, *capacity = nullptr;
  PlanOptions options;
  double time_limit = 0;
  Parse(args, "OOdi", &list, &capacity, &time_limit, &options.threads);
  options.capacity = ToOptionalInt(capacity);
  options.work_budget = time_limit > 0 ? kUnlimitedPlanBudget : kQuickPlanBudget;
  if (time_limit > 0) options.time_limit = time_limit;
  const std::vector<PlanBuffer> buffers = ToVector(list, ToBuffer);
  const Plan plan = ValueOrRaise(WithoutGil([&] { return PlanArena(buffers, options); }));
  constexpr const char* kOutcomes[] = {"optimal", "fits", "impossible", "out of budget"};
  return Build("(Olls)", ToTuple(plan.offsets, FromInt).get(), plan.height, plan.lower_bound,
               kOutcomes[static_cast<int>(plan.outcome)]);
}

Object CheckPlan(PyObject* args) {
  PyObject *buffers = nullptr, *offsets = nullptr, *capacity = nullptr;
  Parse(args, "OOO", &buffers, &offsets, &capacity);
  return FromInt(ValueOrRaise(ValidatePlan(ToVector(buffers, ToBuffer), ToVector(offsets, ToInt),
                                           ToOptionalInt(capacity))));
}

PyMethodDef functions[] = {Entry<Install>("install"),
                           Entry<Uninstall>("uninstall"),
                           Entry<Stats>("stats"),
                           Entry<Trim>("trim"),
                           Entry<MarkStep>("mark_step"),
                           Entry<SetNumpyHook>("hook_numpy"),
                           Entry<HostTableAddress>("host_table"),
                           Entry<HostOfModels>("model_host"),
                           Entry<ParseSize>("parse_size"),
                           Entry<FormatSize>("format_size"),
                           Entry<MakeScope>("scope"),
                           Entry<MakePlan>("plan"),
                           Entry<CheckPlan>("validate_plan"),
                           {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "aliquot._core", nullptr, -1, functions};

// Such a Python finds and loads a module of the stable ABI, but lays its objects out in another
// way.
bool IsFreeThreaded() {
  PyObject* flags = PySys_GetObject("abiflags");
  return flags != nullptr && PyUnicode_FindChar(flags, 't', 0, PY_SSIZE_T_MAX, 1) >= 0;
}

Object MakeModule() {
  if (IsFreeThreaded()) Raise(PyExc_ImportError, "aliquot does not run on a free-threaded Python");
  Object module = Own(PyModule_Create(&definition));
  AddTensorType(module.get());
  AddGrowingScopeFunctions(module.get());
  AddCheckFunctions(module.get());
  AddJobFunctions(module.get());
  AddTracingFunctions(module.get());
  if (PyModule_AddStringConstant(module.get(), "version", ALIQUOT_VERSION) != 0) throw Raised();
  return module;
}

}  // namespace
}  // namespace aliquot::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python fixes the name.
PyMODINIT_FUNC PyInit__core() { return aliquot::python::Translate(aliquot::python::MakeModule); }
