# The sanitizers bring a malloc of their own, and the Python package stays clear of jemalloc.
jemalloc = dependency('jemalloc', include_type: 'system',
                      required: get_option('jemalloc').disable_auto_if(sanitized or not install_cpp))
if jemalloc.found()
  jemalloc_lib = static_library('aliquot-jemalloc-static', 'jemalloc_allocator.cc',
                                dependencies: [core_dep, jemalloc])
  jemalloc_dep = declare_dependency(link_with: jemalloc_lib, compile_args: '-DALIQUOT_JEMALLOC',
                                    dependencies: [core_dep, jemalloc])
  if install_cpp
    public_headers += ['allocator/jemalloc/jemalloc_allocator.h']
    # Naming jemalloc in the program's own link line puts it ahead of libc.
    pkgconfig.generate(
      shared_library('aliquot-jemalloc', objects: jemalloc_lib.extract_all_objects(recursive: false),
                     link_with: core_shared, dependencies: [core_deps, jemalloc],
                     version: meson.project_version(), install: true),
      description: 'An allocator on a jemalloc arena', requires: ['aliquot'],
      libraries: ['-Wl,--push-state,--no-as-needed,-ljemalloc,--pop-state'],
    )
  endif
endif
