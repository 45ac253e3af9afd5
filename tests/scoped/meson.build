gtests += {'scoped': {'sources': files('scoped_allocator_test.cc', 'tensor_test.cc'),
                      'dependencies': core_dep}}
