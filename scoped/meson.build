core_sources += files(
  'dtype.cc',
  'growing_scope.cc',
  'red_zones.cc',
  'scoped_allocator.cc',
  'shape.cc',
  'storage.cc',
  'tensor.cc',
)
core_includes += include_directories('include')
core_lib = static_library('aliquot-static', core_sources, cpp_pch: precompiled,
                          include_directories: core_includes, dependencies: core_deps)
core_dep = declare_dependency(link_with: core_lib,
                              include_directories: core_includes, dependencies: core_deps)
if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
  core_shared = shared_library('aliquot', link_whole: core_lib, dependencies: core_deps,
                               kwargs: shared_options)
  pkgconfig.generate(core_shared, description: 'Allocators, planner, tensors and scopes',
                     requires: ['absl_statusor', 'absl_inlined_vector', 'absl_span'])
endif

jemalloc_dep = dependency('', required: false)
if jemalloc.found()
  jemalloc_lib = static_library('aliquot-jemalloc-static', jemalloc_sources,
                                dependencies: [core_dep, jemalloc])
  jemalloc_dep = declare_dependency(link_with: jemalloc_lib, compile_args: '-DALIQUOT_JEMALLOC',
                                    dependencies: [core_dep, jemalloc])
  if install_cpp
    # Naming jemalloc in the program's own link line puts it ahead of libc.
    pkgconfig.generate(
      shared_library('aliquot-jemalloc', objects: jemalloc_lib.extract_all_objects(recursive: false),
                     link_with: core_shared, dependencies: [core_deps, jemalloc],
                     kwargs: shared_options),
      description: 'An allocator on a jemalloc arena', requires: ['aliquot'],
      libraries: ['-Wl,--push-state,--no-as-needed,-ljemalloc,--pop-state'],
    )
  endif
endif
