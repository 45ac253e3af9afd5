gtests += {'tensor_ops': {'sources': files('tensor_ops_test.cc'), 'dependencies': runtime_dep}}
