gtests += {'plan': {'sources': files('planner_test.cc'), 'dependencies': core_dep}}
