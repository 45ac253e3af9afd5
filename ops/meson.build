runtime_sources += files('builtin.cc')
foreach folder : [
  'attention',
  'control',
  'convolution',
  'elementwise',
  'lowered',
  'normalization',
  'passes',
  'pooling',
  'prepare',
  'product',
  'quantized',
  'recurrent',
  'rewrite',
  'scope',
  'signal',
  'tensor',
  'tensorflow',
  'vision',
]
  subdir(folder)
endforeach
runtime_deps += [
  declare_dependency(include_directories: 'include'),
  highway,
  dependency('eigen3', include_type: 'system'),
]

runtime_sources += custom_target(
  input: runtime_sources + kernel_sources,
  output: 'source_checksum.cc',
  command: ['sh', files('../runtime/weights/checksum_sources.sh'), meson.project_source_root(),
            '@OUTPUT@'],
)

# Nothing calls builtin.cc, which registers the ops, so every object is linked.
runtime_lib = static_library('aliquot-runtime-static', runtime_sources, link_with: kernels_lib,
                             cpp_pch: precompiled, dependencies: [core_dep, runtime_deps])
runtime_dep = declare_dependency(link_whole: runtime_lib, dependencies: [core_dep, runtime_deps])

# A library of its own, so that only the programs that want MPI link it.
mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')
collective_sources = files(
  'collective/collective_reduce.cc',
  'collective/job.cc',
  'collective/shared_memory.cc',
  'collective/window_allocator.cc',
  mpi.found() ? 'collective/mpi_peers.cc' : 'collective/no_peers.cc',
)
collective_lib = static_library('aliquot-collective-static', collective_sources,
                                dependencies: [core_dep, runtime_deps, mpi])
collective_dep = declare_dependency(link_whole: collective_lib, dependencies: [runtime_dep, mpi])

if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
  runtime_shared = shared_library('aliquot-runtime', link_whole: runtime_lib,
                                  link_with: core_shared, dependencies: [core_deps, runtime_deps],
                                  kwargs: shared_options)
  pkgconfig.generate(runtime_shared, description: 'Graphs, kernels and the executor',
                     requires: ['aliquot'])
  collective_shared = shared_library('aliquot-collective', link_whole: collective_lib,
                                     link_with: [runtime_shared, core_shared],
                                     dependencies: [core_deps, mpi],
                                     kwargs: shared_options)
  pkgconfig.generate(collective_shared, description: 'CollectiveReduce and the all-reduce over MPI',
                     requires: ['aliquot-runtime'])
endif
