test('build_and_run', executable('build_and_run', 'build_and_run.cc', dependencies: runtime_dep))
