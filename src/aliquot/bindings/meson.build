c_api_lib = static_library('aliquot-c-static', 'c_api.cc', dependencies: core_dep,
                           build_by_default: install_cpp)
c_api_dep = declare_dependency(link_with: c_api_lib, dependencies: core_dep)
if install_cpp
  install_headers('aliquot.h', subdir: 'aliquot/bindings')
  pkgconfig.generate(
    # It finds the core library beside itself, wherever they are installed.
    shared_library('aliquot-c', objects: c_api_lib.extract_all_objects(recursive: false),
                   link_with: core_shared, dependencies: core_deps,
                   version: meson.project_version(), install: true, install_rpath: '$ORIGIN'),
    description: 'The C interface to arenas, scopes and the planner',
  )
endif

# An interpreter cannot load sanitized code.
if not sanitized
  python = import('python').find_installation(required: get_option('python'))
  if python.found()
    python_dep = python.dependency(version: '>=3.11', include_type: 'system',
                                   required: get_option('python'))
    if python_dep.found()
      subdir('python/aliquot')
    endif
  endif
endif
