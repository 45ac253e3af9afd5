highway = dependency('libhwy', include_type: 'system')
# Of OpenMP, only the pragma for vector loops: the threads are our own.
vector_loops = declare_dependency(compile_args: '-fopenmp-simd')

# Highway has each of these include itself for every instruction set, so they compile apart.
kernel_sources = files('target.cc', 'threads.cc')
foreach folder : ['attention', 'convolution', 'image', 'math', 'product']
  subdir(folder)
endforeach
kernels_lib = static_library('aliquot-kernels-static', kernel_sources,
                             dependencies: [core_dep, highway, vector_loops],
                             override_options: ['unity=off'])
kernels_dep = declare_dependency(link_with: kernels_lib, dependencies: [core_dep, highway, vector_loops])
