# A library of its own, so that only the programs that want MPI link it.
mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')
collective_lib = static_library(
  'aliquot-collective-static',
  files('collective_reduce.cc', 'job.cc', 'window_allocator.cc',
        mpi.found() ? 'mpi_peers.cc' : 'no_peers.cc'),
  dependencies: [core_dep, dependency('openmp'), mpi],
)
collective_dep = declare_dependency(link_whole: collective_lib, dependencies: [runtime_dep, mpi])
command_deps += collective_dep
public_headers += ['ops/collective/job.h']

if install_cpp
  collective_shared = shared_library('aliquot-collective', link_whole: collective_lib,
                                     link_with: [runtime_shared, core_shared],
                                     dependencies: [core_deps, dependency('openmp'), mpi],
                                     version: meson.project_version(), install: true)
  pkgconfig.generate(collective_shared, description: 'CollectiveReduce and the all-reduce over MPI',
                     requires: ['aliquot-runtime'])
endif
