runtime_sources += files(
  'matmul.cc',
  'product.cc',
  'tied_table.cc',
)
