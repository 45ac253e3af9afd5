foreach folder : ['runtime', 'bindings', 'training', 'safety']
  subdir(folder)
endforeach
