executable('tensor_benchmark', 'tensor_benchmark.cc',
           dependencies: [runtime_dep, jemalloc_dep, benchmark_dep])
