# These are compiled on the user's machine, against the PyTorch that is there.
foreach name : [
  'check_table.h',
  'host_table.h',
  'observer_table.h',
  'torch_check.cpp',
  'torch_observer.cpp',
  'torch_ops.h',
  'torch_shim.cpp',
]
  custom_target(name, input: name, output: name, command: ['cp', '@INPUT@', '@OUTPUT@'],
                build_by_default: true, install: get_option('python'),
                install_dir: package_dir / '_torch', install_tag: 'python-runtime')
endforeach
