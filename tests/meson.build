# Each folder adds its test programs to `gtests`: {name: {'sources': ..., 'dependencies': ...}}.
# A test finds the built command in ALIQUOT_COMMAND and this folder in ALIQUOT_TESTS.
gtest_dep = declare_dependency(
  include_directories: include_directories('..'),
  dependencies: [dependency('gmock_main', include_type: 'system'),
                 dependency('gmock', include_type: 'system'),
                 dependency('gtest', include_type: 'system')],
)
test_env = {'ALIQUOT_COMMAND': aliquot.full_path(), 'ALIQUOT_TESTS': meson.current_source_dir()}

gtests = {}
foreach folder : [
  'allocator', 'allocator/plan', 'allocator/trace', 'allocator/guard', 'scoped',
  'runtime', 'runtime/onnx', 'runtime/tensorflow',
  'ops', 'ops/tensor', 'ops/dnn', 'ops/training', 'ops/collective',
  'safety', 'tools', 'tools/plan', 'tools/trace', 'tools/check', 'bindings',
]
  subdir(folder)
endforeach

# Test code is not optimised: that halves its build time.
foreach name, program : gtests
  test(name,
       executable(name + '_test', program['sources'],
                  dependencies: [gtest_dep, program['dependencies']],
                  override_options: ['optimization=0']),
       env: test_env, depends: aliquot, timeout: 600,
       priority: name == 'safety' ? 1 : 0)  # The longest starts first.
endforeach
