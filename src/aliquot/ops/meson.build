runtime_sources += files(
  'activation.cc', 'arithmetic.cc', 'cast.cc', 'elementwise.cc', 'normalization.cc', 'pooling.cc',
  'reshape.cc', 'rewriter.cc', 'slicing.cc', 'strided.cc', 'support.cc', 'window.cc',
)
runtime_deps += [dependency('libhwy', include_type: 'system'),
                 dependency('eigen3', include_type: 'system')]

# Highway has each of these include itself for every instruction set, so they compile apart.
simd_lib = static_library('aliquot-simd-static', 'simd_image.cc', 'simd_math.cc',
                          dependencies: [core_dep, runtime_deps], override_options: ['unity=off'])
