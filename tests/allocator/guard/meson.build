gtests += {'guard': {'sources': files('guard_test.cc'), 'dependencies': core_dep}}
