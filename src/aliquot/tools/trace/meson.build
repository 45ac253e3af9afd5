fs = import('fs')
command_sources += configure_file(
  input: 'report_page.cc.in', output: 'report_page.cc',
  configuration: {'HTML': fs.read('report.html'), 'SCRIPT': fs.read('report.js')},
)
command_sources += files(
  'arena_estimate.cc', 'growth.cc', 'lifetimes.cc', 'names.cc', 'perfetto.cc', 'pprof.cc',
  'profile.cc', 'reader.cc', 'replay.cc', 'report.cc', 'snapshot.cc', 'summary.cc',
  'trace_command.cc',
)
