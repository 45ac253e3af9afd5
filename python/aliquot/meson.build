# The build folder that mirrors this one is the whole package, ready to import.
python = import('python').find_installation(required: get_option('python'))
if not python.found()
  subdir_done()
endif
python_dep = python.dependency(version: '>=3.11', include_type: 'system',
                               required: get_option('python'))
if not python_dep.found()
  subdir_done()
endif
package_dir = python.get_install_dir(pure: false) / 'aliquot'
python_headers = python_dep.partial_dependency(compile_args: true, includes: true)

subdir('_sessions')
subdir('_startup')
subdir('_torch')
foreach name : [
  '__init__.py',
  '__main__.py',
  '_aliasing.py',
  '_check.py',
  '_core.pyi',
  '_growing_scope.py',
  '_hosts.py',
  '_imports.py',
  '_install.py',
  '_job.py',
  '_model.py',
  '_plan.py',
  '_runtime.pyi',
  '_scope.py',
  '_sizes.py',
  '_state.py',
  '_torch_shim.py',
  '_tracing.py',
  'onnxruntime.py',
  'py.typed',
  'pytest_plugin.py',
]
  custom_target(name, input: name, output: name, command: ['cp', '@INPUT@', '@OUTPUT@'],
                build_by_default: true, install: get_option('python'), install_dir: package_dir,
                install_tag: 'python-runtime', depends: sitecustomize)
endforeach

interop_lib = static_library('aliquot-python-static', interop_sources,
                             dependencies: [core_dep, python_headers])
extensions = {'_core': {'sources': core_module_sources, 'dependencies': core_dep}}
if with_runtime
  extensions += {'_runtime': {'sources': runtime_module_sources, 'dependencies': runtime_dep}}
endif

# Hosts keep pointers into the code until the process ends, so it is never unloaded.
foreach name, extension : extensions
  shared_module(name, extension['sources'], name_prefix: '', name_suffix: 'abi3.so',
                dependencies: [extension['dependencies'], python_headers], link_with: interop_lib,
                link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + exports],
                install: get_option('python'), install_dir: package_dir,
                install_tag: 'python-runtime')
endforeach
