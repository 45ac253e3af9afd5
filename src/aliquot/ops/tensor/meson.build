runtime_sources += files('chunks.cc', 'generate.cc', 'index.cc', 'local_norm.cc', 'pad.cc',
                         'rearrange.cc', 'reduce.cc', 'remap.cc', 'resize.cc', 'scan.cc')
