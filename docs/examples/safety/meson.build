test('kernel_example',
     executable('kernel_example', 'kernel_example.cc', dependencies: [gtest_dep, safety_dep],
                override_options: ['optimization=0']))
