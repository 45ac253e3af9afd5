command_sources += files('csv.cc', 'drawing.cc', 'lifetimes.cc', 'plan_command.cc')
command_deps += cpp.find_library('csv', has_headers: 'csv.h')
