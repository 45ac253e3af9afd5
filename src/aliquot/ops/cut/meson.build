runtime_sources += files('apply.cc', 'choose.cc', 'rules.cc')
