foreach name : ['__init__.py', 'binding.py', 'hook.py', 'metadata.py', 'options.py', 'source.py',
                'stand_in.py']
  custom_target(name, input: name, output: name, command: ['cp', '@INPUT@', '@OUTPUT@'],
                build_by_default: true, install: get_option('python'),
                install_dir: package_dir / '_sessions', install_tag: 'python-runtime')
endforeach
