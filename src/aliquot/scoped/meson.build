core_sources += files('dtype.cc', 'shape.cc')
public_headers += ['scoped/dtype.h', 'scoped/scoped_allocator.h', 'scoped/shape.h', 'scoped/tensor.h']
