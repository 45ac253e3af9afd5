executable('allocator_benchmark', 'allocator_benchmark.cc', dependencies: [core_dep, benchmark_dep])
