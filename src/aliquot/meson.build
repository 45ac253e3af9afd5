# Each folder adds to the lists of the library that it belongs to. `public_headers` holds paths
# from this folder; nothing else is installed.
public_headers = []

abseil = []
foreach name : ['status', 'statusor', 'strings', 'str_format', 'inlined_vector', 'flat_hash_map',
                'flat_hash_set', 'btree', 'span']
  abseil += dependency('absl_' + name, include_type: 'system')
endforeach

core_sources = []
core_deps = [abseil, dependency('threads')]
subdir('allocator')
subdir('allocator/plan')
subdir('allocator/trace')
subdir('allocator/guard')
subdir('scoped')
core_lib = static_library('aliquot-static', core_sources,
                          include_directories: source_root, dependencies: core_deps)
core_dep = declare_dependency(link_with: core_lib,
                              include_directories: source_root, dependencies: core_deps)
if install_cpp
  core_shared = shared_library('aliquot', link_whole: core_lib, dependencies: core_deps,
                               version: meson.project_version(), install: true)
  pkgconfig.generate(core_shared, description: 'Allocators, planner, tensors and scopes',
                     requires: ['absl_statusor', 'absl_inlined_vector', 'absl_span'])
endif

# jemalloc replaces malloc in whatever links it, so it has a library of its own.
jemalloc_dep = dependency('', required: false)
subdir('allocator/jemalloc')

if with_runtime
  runtime_sources = []
  runtime_deps = [dependency('openmp'), dependency('protobuf', include_type: 'system')]
  subdir('runtime')
  subdir('runtime/onnx')
  subdir('runtime/tensorflow')
  subdir('ops')
  subdir('ops/tensor')
  subdir('ops/dnn')
  subdir('ops/cut')
  subdir('ops/training')
  # Ops and passes register themselves, so every object is linked.
  runtime_lib = static_library('aliquot-runtime-static', runtime_sources, link_with: simd_lib,
                               dependencies: [core_dep, runtime_deps])
  runtime_dep = declare_dependency(link_whole: runtime_lib, dependencies: [core_dep, runtime_deps])
  if install_cpp
    runtime_shared = shared_library('aliquot-runtime', link_whole: runtime_lib,
                                    link_with: core_shared, dependencies: [core_deps, runtime_deps],
                                    version: meson.project_version(), install: true)
    pkgconfig.generate(runtime_shared, description: 'Graphs, kernels and the executor',
                       requires: ['aliquot'])
  endif

  command_sources = []
  command_deps = [runtime_dep, jemalloc_dep, dependency('CLI11', include_type: 'system'),
                  dependency('nlohmann_json', include_type: 'system')]
  subdir('ops/collective')
  subdir('safety')
  subdir('tools')
  subdir('tools/plan')
  subdir('tools/trace')
  subdir('tools/check')
  # With whole dependencies, this archive would take in the runtime's objects too.
  command_headers = []
  foreach dependency : command_deps
    command_headers += dependency.partial_dependency(compile_args: true, includes: true)
  endforeach
  command_lib = static_library('aliquot-command-static', command_sources,
                               dependencies: command_headers)
endif

if install_cpp
  install_headers(public_headers, subdir: 'aliquot', preserve_path: true)
endif
