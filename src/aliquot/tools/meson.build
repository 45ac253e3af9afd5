command_sources += files('command.cc', 'demo.cc', 'dispatch.cc', 'explanation.cc',
                         'model_options.cc', 'run.cc', 'session.cc')
