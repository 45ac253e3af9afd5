core_sources += files('encoder.cc', 'recorder.cc')
public_headers += ['allocator/trace/recorder.h']
