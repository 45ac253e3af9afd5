kernel_sources += files(
  'loops.cc',
)
