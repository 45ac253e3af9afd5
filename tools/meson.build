command_sources = files(
  'check/check_command.cc',
  'command.cc',
  'demo/demo.cc',
  'demo/networks.cc',
  'dispatch.cc',
  'explanation.cc',
  'model_options.cc',
  'plan/csv.cc',
  'plan/drawing.cc',
  'plan/lifetimes.cc',
  'plan/plan_command.cc',
  'run.cc',
  'session.cc',
  'state_steps.cc',
  'trace/advice.cc',
  'trace/checkpoints.cc',
  'trace/arena_estimate.cc',
  'trace/growth.cc',
  'trace/import/cuda_snapshot.cc',
  'trace/import/document.cc',
  'trace/import/pickle.cc',
  'trace/import/profiler_json.cc',
  'trace/input.cc',
  'trace/lifetimes.cc',
  'trace/perfetto.cc',
  'trace/pprof.cc',
  'trace/profile.cc',
  'trace/replay.cc',
  'trace/report.cc',
  'trace/snapshot.cc',
  'trace/summary.cc',
  'trace/summary_text.cc',
  'trace/what_if.cc',
  'trace/trace_command.cc',
)
command_sources += custom_target(
  input: 'trace/pprof.proto',
  output: ['pprof.pb.cc', 'pprof.pb.h'],
  command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@/trace', '--cpp_out=@OUTDIR@', '@INPUT@'],
)
fs = import('fs')
command_sources += configure_file(
  input: 'trace/report_page.cc.in', output: 'report_page.cc',
  configuration: {'HTML': fs.read('trace/report.html'), 'SCRIPT': fs.read('trace/report.js')},
)

# Where only the libraries are wanted, the command is left out if it lacks one of its own needs.
own_need = {'required': get_option('tests') or get_option('python'), 'disabler': true}
# Neither MPI nor jemalloc changes how these sources compile, so a compiler cache serves the wheel.
common_deps = [
  runtime_dep, safety_dep,
  dependency('CLI11', include_type: 'system', kwargs: own_need),
  dependency('nlohmann_json', include_type: 'system', kwargs: own_need),
  dependency('zlib', include_type: 'system', kwargs: own_need),
  cpp.find_library('csv', has_headers: 'csv.h', kwargs: own_need),
]
command_deps = common_deps + [collective_dep, jemalloc_dep]

# With whole dependencies, this archive would take in the runtime's objects too.
command_headers = []
foreach dependency : common_deps
  command_headers += dependency.partial_dependency(compile_args: true, includes: true)
endforeach
jemalloc_headers = jemalloc_dep.partial_dependency(compile_args: true, includes: true)
backing_lib = static_library('aliquot-backing-static', 'backing_allocator.cc',
                             dependencies: [command_headers, jemalloc_headers])
command_lib = static_library('aliquot-command-static', command_sources, cpp_pch: precompiled,
                             dependencies: command_headers, link_whole: backing_lib)
