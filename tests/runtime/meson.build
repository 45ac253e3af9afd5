gtests += {'runtime': {'sources': files('hazards_test.cc', 'model_test.cc'),
                       'dependencies': runtime_dep}}
