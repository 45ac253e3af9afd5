kernel_sources += files(
  'image.cc',
)
