gtests += {'guard': {'sources': files('guard_test.cc'), 'dependencies': core_dep}}

# For memory_tools_test.py. In a release build only this one file is instrumented.
executable('misuse-asan', 'misuse.cc', dependencies: core_dep,
           cpp_args: '-fsanitize=address', link_args: '-fsanitize=address',
           override_options: ['optimization=0'])
if not sanitized
  executable('misuse', 'misuse.cc', dependencies: core_dep, override_options: ['optimization=0'])
endif
