if mpi.found()
  executable('all_reduce', 'all_reduce.cc', dependencies: collective_dep)
endif
