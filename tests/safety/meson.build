gtests += {
  'safety': {
    'sources': files('check_test.cc', 'kernels_test.cc', 'random_graph.cc', 'stress_test.cc'),
    'dependencies': safety_dep,
  },
}

# scripts/sanitize builds this again with libFuzzer.
executable('fuzz-replay', 'fuzz/replay.cc', 'fuzz/targets.cc', link_with: command_lib,
           dependencies: command_deps, override_options: ['optimization=0'])
