foreach name, program : {
  'c_api': {'source': 'c_api.c', 'dependencies': c_api_dep},
  'pmr': {'source': 'pmr.cc', 'dependencies': core_dep},
  'own_allocator': {'source': 'own_allocator.cc', 'dependencies': runtime_dep},
}
  test(name + '_example',
       executable(name + '_example', program['source'], dependencies: program['dependencies']))
endforeach
# onnxruntime.c needs ONNX Runtime's header, so tests/bindings/examples_test.py builds it.
