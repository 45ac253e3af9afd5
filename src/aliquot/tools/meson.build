command_sources += files('command.cc', 'main.cc')
