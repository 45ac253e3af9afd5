project('aliquot', 'cpp', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=0.63',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'b_ndebug=true',
                    'warning_level=2', 'unity=on', 'unity_size=8',
                    'pkgconfig.relocatable=true'],
)

cpp = meson.get_compiler('cpp')
add_project_arguments(
  cpp.get_supported_arguments('-fno-semantic-interposition', '-fno-math-errno', '-Wthread-safety',
                              '-Wno-missing-field-initializers', '-Wno-sign-compare',
                              # GCC raises these two inside Abseil's and its own containers.
                              '-Wno-maybe-uninitialized', '-Wno-restrict',
                              # GCC takes the sources of a unity build for headers.
                              '-Wno-subobject-linkage'),
  '-DALIQUOT_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)
# Newer GCCs raise this when Abseil moves an empty InlinedVector, such as a scalar's Shape.
if cpp.get_id() == 'gcc' and cpp.version().version_compare('>=13')
  add_project_arguments('-Wno-uninitialized', language: 'cpp')
endif
# Clang raises this inside GCC 12's std::stable_sort.
if cpp.get_id() == 'clang'
  add_project_arguments('-Wno-deprecated-declarations', language: 'cpp')
endif

with_runtime = get_option('runtime')
install_cpp = not get_option('python')
sanitized = get_option('b_sanitize') != 'none'
pkgconfig = import('pkgconfig')
protoc = find_program('protoc', required: with_runtime)

# Private headers are included from the root, and public ones from each module's include/.
source_root = include_directories('.')
precompiled = '../precompiled/library.h'  # From a module's folder.
shared_options = {'version': meson.project_version(), 'install': true, 'install_rpath': '$ORIGIN'}

# For <aliquot/allocator/abseil.h>. An Abseil from between releases has no number.
abseil_release = cpp.get_define('ABSL_LTS_RELEASE_VERSION', prefix: '#include <absl/base/config.h>',
                                dependencies: dependency('absl_config'))
configure_file(output: 'aliquot_abseil_release.h', install: install_cpp,
               install_dir: get_option('includedir') / 'aliquot/allocator',
               configuration: {'ALIQUOT_ABSEIL_RELEASE': '0@0@'.format(abseil_release).to_int()})

# Each module includes only from those before it.
subdir('allocator')
subdir('scoped')
if with_runtime
  subdir('kernels')
  subdir('runtime')
  subdir('ops')
  subdir('safety')
  subdir('tools')
  aliquot = executable('aliquot', 'tools/main.cc', link_whole: command_lib,
                       dependencies: command_deps, install: true)
endif
subdir('bindings')
if not sanitized  # An interpreter cannot load sanitized code.
  subdir('python/aliquot')
endif

if install_cpp
  foreach name : ['aliquot-config.cmake', 'aliquot-config-version.cmake']
    configure_file(input: 'scripts/cmake' / name + '.in', output: name,
                   configuration: {'VERSION': meson.project_version(),
                                   'LIBDIR': get_option('prefix') / get_option('libdir'),
                                   'INCLUDEDIR': get_option('prefix') / get_option('includedir')},
                   install_dir: get_option('libdir') / 'cmake/aliquot')
  endforeach
endif

if get_option('tests') and with_runtime
  subdir('tests')
  subdir('docs/examples')
endif
if get_option('benchmarks') and with_runtime
  subdir('benchmarks')
endif
