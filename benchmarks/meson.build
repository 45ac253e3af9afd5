benchmark_dep = dependency('benchmark', include_type: 'system')
executable('allocator_benchmark', 'allocator/allocator_benchmark.cc',
           dependencies: [core_dep, benchmark_dep])
executable('write_trace', 'trace/write_trace.cc', dependencies: core_dep)
executable('tensor_benchmark', 'runtime/tensor_benchmark.cc',
           dependencies: [runtime_dep, jemalloc_dep, benchmark_dep])
executable('scaling', 'safety/scaling.cc', dependencies: [benchmark_dep, safety_dep])
if mpi.found()
  executable('all_reduce', 'collective/all_reduce.cc', dependencies: collective_dep)
endif
