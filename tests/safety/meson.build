gtests += {
  'safety': {
    'sources': files('check_test.cc', 'kernels_test.cc', 'random_graph.cc', 'stress_test.cc'),
    'dependencies': safety_dep,
  },
}

# scripts/sanitize builds this again with libFuzzer.
trace_readers = []
foreach source : command_sources
  if import('fs').stem(source) in ['arena_estimate', 'command', 'csv', 'growth', 'lifetimes', 'names',
                                   'profile', 'reader', 'replay', 'summary']
    trace_readers += source
  endif
endforeach
executable('fuzz-replay', 'fuzz/replay.cc', 'fuzz/targets.cc',
           objects: aliquot.extract_objects(trace_readers),
           dependencies: command_deps, override_options: ['optimization=0'])
