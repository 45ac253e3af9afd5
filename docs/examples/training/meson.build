data_parallel = executable('data_parallel', 'data_parallel.cc', dependencies: collective_dep)
test('data_parallel', data_parallel)
if can_launch
  test('data_parallel_ranks_agree', find_program('ranks_agree.py'), args: [mpirun.full_path(), data_parallel],
       env: mpi_env, timeout: 300)
endif

test('forwarding_table',
     executable('forwarding_table', 'forwarding_table.cc', dependencies: collective_dep),
     args: [files('../../forwarding.md'), '--check'])
