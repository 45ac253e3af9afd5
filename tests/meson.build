# Each program, with what it links and its sources. A test finds the built command in
# ALIQUOT_COMMAND and this folder in ALIQUOT_TESTS.
gtests = {
  'allocator': [[core_dep, jemalloc_dep], files(
    'allocator/allocator_test.cc',
    'allocator/arena_test.cc',
    'allocator/fork_safe_mutex_test.cc',
  )],
  'guard': [core_dep, files(
    'allocator/guard/guard_test.cc',
  )],
  'plan': [core_dep, files(
    'allocator/plan/planner_test.cc',
  )],
  'recorder': [core_dep, files(
    'allocator/trace/recorder_test.cc',
  )],
  'scoped': [core_dep, files(
    'scoped/device_test.cc',
    'scoped/growing_scope_test.cc',
    'scoped/scoped_allocator_test.cc',
    'scoped/tensor_test.cc',
  )],
  'kernels': [kernels_dep, files(
    'kernels/convolution_test.cc',
    'kernels/product_test.cc',
  )],
  'runtime': [runtime_dep, files(
    'runtime/device_memory_test.cc',
    'runtime/hazards_test.cc',
    'runtime/model_test.cc',
    'runtime/plan_policy_test.cc',
    'runtime/state_test.cc',
    'runtime/weights_test.cc',
    'runtime/shapes_test.cc',
  )],
  'onnx': [runtime_dep, files(
    'runtime/onnx/conformance_test.cc',
    'runtime/onnx/import_test.cc',
  )],
  'tensor_ops': [runtime_dep, files(
    'ops/tensor/tensor_ops_test.cc',
  )],
  'training': [collective_dep, files(
    'ops/scope/scopes_test.cc',
    'ops/tensorflow/in_place_test.cc',
  )],
  'job': [collective_dep, files(
    'ops/collective/job_test.cc',
  )],
  'safety': [safety_dep, files(
    'safety/check_test.cc',
    'safety/kernel_check_test.cc',
    'safety/kernels_test.cc',
    'safety/pass_check_test.cc',
    'safety/random_graph.cc',
    'safety/stress_test.cc',
  )],
  'c_api': [c_models_dep, files(
    'bindings/c_api_test.cc',
    'bindings/c_models_test.cc',
  )],
}

gtest_dep = [dependency('gmock_main', include_type: 'system'),
             dependency('gmock', include_type: 'system'),
             dependency('gtest', include_type: 'system')]
test_env = {'ALIQUOT_COMMAND': aliquot.full_path(), 'ALIQUOT_TESTS': meson.current_source_dir()}
unoptimized = ['optimization=0']  # That halves the time to build a test.

# All the sources compile as one target, so that they share a precompiled header.
test_sources = []
foreach name, program : gtests
  test_sources += program[1]
endforeach
test_objects = static_library(
  'test-objects', test_sources, cpp_pch: '../precompiled/tests.h', build_by_default: false,
  dependencies: [gtest_dep, command_headers, jemalloc_headers,
                 c_api_dep.partial_dependency(includes: true)],
  override_options: unoptimized + ['unity=off'],
)

test_programs = {}
foreach name, program : gtests
  test_programs += {
    name: executable(name + '_test', objects: test_objects.extract_objects(program[1]),
                     dependencies: [gtest_dep, program[0]], link_language: 'cpp'),
  }
  test(name, test_programs[name], env: test_env, depends: aliquot, timeout: 600,
       priority: name == 'safety' ? 1 : 0)  # The longest starts first.
endforeach

mpirun = find_program('mpirun', required: false)
can_launch = mpi.found() and mpirun.found()
mpi_env = {
  'OMPI_ALLOW_RUN_AS_ROOT': '1',
  'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
  # More ranks than cores, for Open MPI 4 and 5.
  'OMPI_MCA_rmaps_base_oversubscribe': '1',
  'PRTE_MCA_rmaps_default_mapping_policy': ':oversubscribe',
  # Open MPI does not free all its memory.
  'ASAN_OPTIONS': 'detect_leaks=0',
}
if can_launch
  test('job_on_three_ranks', mpirun, args: ['-n', '3', test_programs['job']], env: mpi_env,
       timeout: 300)
endif

# For memory_tools_test.py. In a release build only this one file is instrumented.
if not sanitized
  executable('misuse', 'allocator/guard/misuse.cc', dependencies: core_dep,
             override_options: unoptimized)
  executable('misuse-asan', 'allocator/guard/misuse.cc', dependencies: core_dep,
             cpp_args: '-fsanitize=address', link_args: '-fsanitize=address',
             override_options: unoptimized)
endif

# For scripts/sanitize.
executable('fuzz', 'safety/fuzz/targets.cc', link_with: command_lib, dependencies: command_deps,
           link_args: '-fsanitize=fuzzer', build_by_default: false)
