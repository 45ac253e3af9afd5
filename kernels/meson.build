highway = dependency('libhwy', include_type: 'system')

# Highway has each of these include itself for every instruction set, so they compile apart.
kernel_sources = []
foreach folder : ['attention', 'convolution', 'image', 'math', 'product']
  subdir(folder)
endforeach
kernels_lib = static_library('aliquot-kernels-static', kernel_sources,
                             cpp_args: '-fopenmp-simd', dependencies: [core_dep, highway],
                             override_options: ['unity=off'])
