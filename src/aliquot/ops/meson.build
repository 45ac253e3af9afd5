runtime_sources += files(
  'activation.cc', 'arithmetic.cc', 'cast.cc', 'elementwise.cc', 'normalization.cc', 'pooling.cc', 'reshape.cc',
  'rewriter.cc', 'simd_image.cc',
  'simd_math.cc', 'slicing.cc', 'strided.cc', 'support.cc',
  'window.cc',
)
runtime_deps += [dependency('libhwy', include_type: 'system'),
                 dependency('eigen3', include_type: 'system')]
