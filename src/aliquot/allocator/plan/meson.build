core_sources += files('buffers.cc', 'occupancy.cc', 'planner.cc', 'problem.cc', 'validator.cc')
public_headers += 'allocator/plan/planner.h'
