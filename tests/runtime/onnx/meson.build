gtests += {'onnx': {'sources': files('conformance_test.cc', 'import_test.cc'),
                    'dependencies': runtime_dep}}
