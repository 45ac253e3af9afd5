gtests += {
  'training': {
    'sources': files('in_place_test.cc', 'scopes_test.cc'),
    'dependencies': collective_dep,
  },
}
