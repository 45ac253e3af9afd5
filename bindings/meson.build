c_api_lib = static_library('aliquot-c-static', 'c_api.cc', include_directories: 'include',
                           dependencies: core_dep, build_by_default: install_cpp)
c_api_dep = declare_dependency(link_with: c_api_lib, include_directories: 'include',
                               dependencies: core_dep)
if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
  pkgconfig.generate(
    shared_library('aliquot-c', objects: c_api_lib.extract_all_objects(recursive: false),
                   link_with: core_shared, dependencies: core_deps, kwargs: shared_options),
    description: 'The C interface to arenas, scopes and the planner',
  )
endif

# python/aliquot/meson.build makes the extension modules of these.
interop_sources = files(
  'python/interop.cc',
  'python/tensor_object.cc',
)
core_module_sources = files(
  'python/check/checker.cc',
  'python/check/elements.cc',
  'python/check/functions.cc',
  'python/check/numpy_calls.cc',
  'python/check/op_rules.cc',
  'python/check/operand.cc',
  'python/check/saved_tensors.cc',
  'python/check/schema_check.cc',
  'python/check/self_overlap.cc',
  'python/check/torch_calls.cc',
  'python/check/unwritten.cc',
  'python/core_module.cc',
  'python/growing_scope.cc',
  'python/hooks.cc',
  'python/host_memory.cc',
  'python/job_tally.cc',
  'python/stacks.cc',
  'python/tracing/activity.cc',
  'python/tracing/functions.cc',
  'python/tracing/numpy_arrays.cc',
  'python/tracing/tracer.cc',
)
runtime_module_sources = files(
  'python/arrays.cc',
  'python/interrupt.cc',
  'python/runtime_module.cc',
  'python/state_functions.cc',
)
exports = meson.current_source_dir() / 'python/exports.map'
