command_sources += files('check_command.cc')
