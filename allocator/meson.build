abseil = []
foreach name : ['status', 'statusor', 'strings', 'str_format', 'inlined_vector', 'flat_hash_map',
                'flat_hash_set', 'btree', 'span']
  abseil += dependency('absl_' + name, include_type: 'system')
endforeach
core_deps = [abseil, dependency('threads')]
core_includes = [source_root, include_directories('include')]

# scoped/meson.build makes the core library of these and its own.
core_sources = files(
  'adaptors/limit_allocator.cc',
  'arena/address_ranges.cc',
  'arena/arena.cc',
  'arena/arena_core.cc',
  'arena/best_fit.cc',
  'arena/block_table.cc',
  'arena/decay.cc',
  'arena/host_arena.cc',
  'arena/malloc_trimmer.cc',
  'arena/page_pool.cc',
  'arena/size_map.cc',
  'arena/write_forecast.cc',
  'guard/fill.cc',
  'guard/guard_allocator.cc',
  'guard/poison.cc',
  'plan/blocks.cc',
  'plan/buffers.cc',
  'plan/exhaustive.cc',
  'plan/greedy.cc',
  'plan/occupancy.cc',
  'plan/parts.cc',
  'plan/planner.cc',
  'plan/portfolio.cc',
  'plan/problem.cc',
  'plan/search.cc',
  'plan/validator.cc',
  'system/byte_size.cc',
  'system/default_allocator.cc',
  'system/fork_safe_mutex.cc',
  'system/pages.cc',
  'system/process_memory.cc',
  'system/ticker.cc',
  'trace/encoder.cc',
  'trace/events.cc',
  'trace/file.cc',
  'trace/names.cc',
  'trace/reader.cc',
  'trace/recorder.cc',
)

# jemalloc replaces malloc in whatever links it, so it has a library of its own. The sanitizers
# bring their own malloc, and the Python package stays clear of it.
jemalloc = dependency('jemalloc', include_type: 'system',
                      required: get_option('jemalloc').disable_auto_if(sanitized or not install_cpp))
jemalloc_sources = files('adaptors/jemalloc_allocator.cc')

if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'),
                 exclude_directories: jemalloc.found() ? [] : ['allocator/jemalloc'])
endif
