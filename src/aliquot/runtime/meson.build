runtime_sources += files('graph.cc')
public_headers += ['runtime/attributes.h', 'runtime/graph.h', 'runtime/kernel.h', 'runtime/model.h',
                   'runtime/pass.h']
