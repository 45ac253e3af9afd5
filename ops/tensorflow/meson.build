runtime_sources += files(
  'accumulate.cc',
  'arrays.cc',
  'coefficientwise.cc',
  'cross_entropy.cc',
  'decompositions.cc',
  'depthwise_gradients.cc',
  'linear_algebra.cc',
  'lower.cc',
  'per_channel.cc',
  'pooling_gradients.cc',
  'pooling_sequence.cc',
  'windows.cc',
)
