safety_sources = files(
  'check.cc',
  'differential.cc',
  'graph_comparison.cc',
  'interpreter.cc',
  'kernel_check.cc',
  'pass_check.cc',
  'rounding.cc',
  'shadow_memory.cc',
  'tensorflow_wiring.cc',
  'verifier.cc',
  'watched_run.cc',
)
safety_lib = static_library('aliquot-safety-static', safety_sources, include_directories: 'include',
                            dependencies: [core_dep, runtime_deps])
safety_dep = declare_dependency(link_with: safety_lib, include_directories: 'include',
                                dependencies: runtime_dep)
if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
  safety_shared = shared_library('aliquot-safety', link_whole: safety_lib,
                                 link_with: [core_shared, runtime_shared], dependencies: core_deps,
                                 kwargs: shared_options)
  pkgconfig.generate(safety_shared, description: 'Checks of the sharing in a model',
                     requires: ['aliquot-runtime'])
endif
