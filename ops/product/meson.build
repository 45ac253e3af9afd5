runtime_sources += files(
  'linear.cc',
  'matmul.cc',
  'tied_table.cc',
)
