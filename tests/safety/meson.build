gtests += {
  'safety': {
    'sources': files('check_test.cc', 'kernels_test.cc', 'random_graph.cc', 'stress_test.cc'),
    'dependencies': safety_dep,
  },
}

# scripts/sanitize builds this again with libFuzzer.
trace_readers = []
foreach name : ['arena_estimate', 'growth', 'lifetimes', 'names', 'profile', 'reader', 'replay',
                'summary']
  trace_readers += 'src/aliquot/tools/trace/@0@.cc'.format(name)
endforeach
executable('fuzz-replay', 'fuzz/replay.cc', 'fuzz/targets.cc',
           objects: aliquot.extract_objects('src/aliquot/tools/command.cc', trace_readers),
           dependencies: safety_dep, override_options: ['optimization=0'])
