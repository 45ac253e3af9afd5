core_sources += files(
  'arena.cc', 'best_fit.cc', 'default_allocator.cc', 'events.cc', 'fork_safe_mutex.cc', 'heap.cc',
  'limit_allocator.cc', 'page_pool.cc', 'pages.cc', 'range_set.cc',
)
public_headers += [
  'allocator/allocator.h', 'allocator/arena.h', 'allocator/events.h', 'allocator/limit_allocator.h',
  'allocator/pmr.h', 'allocator/status.h',
]
