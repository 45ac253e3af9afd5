mpirun = find_program('mpirun', required: false)
can_launch = mpi.found() and mpirun.found()
mpi_env = {
  'OMPI_ALLOW_RUN_AS_ROOT': '1',
  'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
  # More ranks than cores, for Open MPI 4 and 5.
  'OMPI_MCA_rmaps_base_oversubscribe': '1',
  'PRTE_MCA_rmaps_default_mapping_policy': ':oversubscribe',
  # Open MPI does not free all its memory.
  'ASAN_OPTIONS': 'detect_leaks=0',
}

# The same tests hold for any number of ranks.
job_test = executable('job_test', 'job_test.cc', dependencies: [gtest_dep, collective_dep],
                      override_options: ['optimization=0'])
test('job', job_test)
if can_launch
  test('job_on_three_ranks', mpirun, args: ['-n', '3', job_test], env: mpi_env, timeout: 300)
endif
