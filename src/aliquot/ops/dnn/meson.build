runtime_sources += files('blocked.cc', 'convolution.cc', 'fusion.cc', 'layout.cc', 'matmul.cc',
                         'onednn.cc', 'packing.cc')
runtime_deps += cpp.find_library('dnnl', has_headers: 'oneapi/dnnl/dnnl.hpp')
