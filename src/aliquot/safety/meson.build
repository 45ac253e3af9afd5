safety_lib = static_library(
  'aliquot-safety-static',
  files('check.cc', 'differential.cc', 'kernel_check.cc', 'shadow_memory.cc',
        'tensorflow_wiring.cc', 'verifier.cc', 'watched_run.cc'),
  dependencies: [core_dep, runtime_deps],
)
safety_dep = declare_dependency(link_with: safety_lib, dependencies: runtime_dep)
command_deps += safety_dep
public_headers += ['safety/check.h', 'safety/kernel_check.h', 'safety/testing.h']
if install_cpp
  safety_shared = shared_library('aliquot-safety', link_whole: safety_lib,
                                 link_with: [core_shared, runtime_shared], dependencies: core_deps,
                                 version: meson.project_version(), install: true)
  pkgconfig.generate(safety_shared, description: 'Checks of the sharing in a model',
                     requires: ['aliquot-runtime'])
endif
