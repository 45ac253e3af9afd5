gtests += {'c_api': {'sources': files('c_api_test.cc'), 'dependencies': c_api_dep}}
