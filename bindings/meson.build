c_api_lib = static_library('aliquot-c-static', 'c_api.cc', include_directories: 'include',
                           dependencies: core_dep, build_by_default: install_cpp)
c_api_dep = declare_dependency(link_with: c_api_lib, include_directories: 'include',
                               dependencies: core_dep)
if with_runtime
  c_models_lib = static_library('aliquot-model-c-static', 'c_models.cc', build_by_default: install_cpp,
                                dependencies: [c_api_dep, runtime_deps])
  c_models_dep = declare_dependency(link_with: c_models_lib, dependencies: [c_api_dep, runtime_dep])
endif
if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
  c_shared = shared_library('aliquot-c', objects: c_api_lib.extract_all_objects(recursive: false),
                            link_with: core_shared, dependencies: core_deps, kwargs: shared_options)
  pkgconfig.generate(c_shared, description: 'The C interface to arenas, scopes and the planner')
endif
if install_cpp and with_runtime
  c_models_shared = shared_library(
    'aliquot-model-c', objects: c_models_lib.extract_all_objects(recursive: false),
    link_with: [c_shared, runtime_shared, core_shared], dependencies: core_deps, kwargs: shared_options,
  )
  pkgconfig.generate(c_models_shared, description: 'The C interface to models', requires: 'aliquot-c')

  # The provider needs ONNX Runtime's headers, and not its library.
  onnxruntime_flags = get_option('onnxruntime_headers') == '' ? [] : [
    '-isystem' + get_option('onnxruntime_headers'),
  ]
  onnxruntime = dependency('libonnxruntime', version: '>=1.23', required: false, include_type: 'system')
  if onnxruntime.found() or onnxruntime_flags.length() > 0
    # It is never unloaded, since its idle threads outlive the sessions.
    shared_module('aliquot-provider', 'provider.cc', include_directories: [source_root, 'include'],
                  cpp_args: onnxruntime_flags, link_args: '-Wl,-z,nodelete',
                  link_with: [c_models_shared, c_shared], install: true, install_rpath: '$ORIGIN',
                  dependencies: onnxruntime.partial_dependency(compile_args: true, includes: true))
  endif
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
