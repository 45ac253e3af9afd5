# tests/bindings/examples_test.py builds those that need ONNX Runtime's header or a model.
examples = {}
foreach name, program : {
  'c_api': ['bindings/c_api.c', c_api_dep],
  'pmr': ['bindings/pmr.cc', core_dep],
  'own_allocator': ['bindings/own_allocator.cc', runtime_dep],
  'build_and_run': ['runtime/build_and_run.cc', runtime_dep],
  'twice': [['runtime/twice.cc', 'runtime/twice_test.cc'], [gtest_dep, safety_dep]],
  'kernel_example': ['safety/kernel_example.cc', [gtest_dep, safety_dep]],
  'data_parallel': ['training/data_parallel.cc', collective_dep],
  'forwarding_table': ['training/forwarding_table.cc', collective_dep],
}
  examples += {
    name: executable(name, program[0], dependencies: program[1], override_options: unoptimized),
  }
  test(name + '_example', examples[name],
       args: name == 'forwarding_table' ? [files('../forwarding.md'), '--check'] : [])
endforeach

if can_launch
  test('data_parallel_ranks_agree', find_program('training/ranks_agree.py'),
       args: [mpirun.full_path(), examples['data_parallel']], env: mpi_env, timeout: 300)
endif
