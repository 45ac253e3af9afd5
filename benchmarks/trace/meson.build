executable('write_trace', 'write_trace.cc', dependencies: core_dep)
