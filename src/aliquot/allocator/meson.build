core_sources += files('default_allocator.cc', 'events.cc', 'limit_allocator.cc', 'pages.cc')
public_headers += ['allocator/allocator.h', 'allocator/events.h', 'allocator/limit_allocator.h',
                   'allocator/pmr.h', 'allocator/status.h']
