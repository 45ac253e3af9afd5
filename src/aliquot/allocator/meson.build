core_sources += files('events.cc')
public_headers += ['allocator/allocator.h', 'allocator/events.h', 'allocator/status.h']
