gtests += {'recorder': {'sources': files('recorder_test.cc'), 'dependencies': core_dep}}
