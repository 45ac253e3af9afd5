command_sources += files('command.cc', 'demo.cc', 'explanation.cc', 'main.cc', 'model_options.cc',
                         'run.cc', 'session.cc')
