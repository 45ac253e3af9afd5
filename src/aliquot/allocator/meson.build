core_sources += files('default_allocator.cc', 'events.cc')
public_headers += ['allocator/allocator.h', 'allocator/events.h', 'allocator/status.h']
