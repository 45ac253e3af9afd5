benchmark_dep = dependency('benchmark', include_type: 'system')
foreach folder : ['allocator', 'plan', 'trace', 'runtime', 'collective', 'safety']
  subdir(folder)
endforeach
