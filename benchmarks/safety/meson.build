executable('scaling', 'scaling.cc', dependencies: [benchmark_dep, safety_dep])
