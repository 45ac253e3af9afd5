core_sources += files('fill.cc', 'guard_allocator.cc', 'poison.cc')
public_headers += ['allocator/guard/guard_allocator.h']
