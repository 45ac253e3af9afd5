sitecustomize = custom_target(
  'sitecustomize.py', input: 'sitecustomize.py', output: 'sitecustomize.py',
  command: ['cp', '@INPUT@', '@OUTPUT@'], install: get_option('python'),
  install_dir: package_dir / '_startup', install_tag: 'python-runtime',
)
