gtests += {
  'allocator': {
    'sources': files('allocator_test.cc', 'arena_test.cc'),
    'dependencies': [core_dep, jemalloc_dep],
  },
}
