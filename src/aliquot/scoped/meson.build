core_sources += files('dtype.cc', 'scoped_allocator.cc', 'shape.cc', 'storage.cc', 'tensor.cc')
public_headers += ['scoped/dtype.h', 'scoped/scoped_allocator.h', 'scoped/shape.h', 'scoped/tensor.h']
core_sources += files('red_zones.cc')
public_headers += ['scoped/red_zones.h']
