core_sources += files(
  'blocks.cc', 'buffers.cc', 'exhaustive.cc', 'greedy.cc', 'occupancy.cc', 'parts.cc', 'planner.cc',
  'portfolio.cc', 'problem.cc', 'search.cc', 'validator.cc',
)
public_headers += 'allocator/plan/planner.h'
