gtests += {
  'safety': {
    'sources': files('check_test.cc', 'kernels_test.cc', 'random_graph.cc', 'stress_test.cc'),
    'dependencies': safety_dep,
  },
}
