runtime_sources += files(
  'attention/attention.cc',
  'attention/cache.cc',
  'attention/lowering.cc',
  'attention/merged_heads.cc',
  'attention/recognize.cc',
  'attention/rotary.cc',
  'attention/tiles.cc',
  'builtin.cc',
  'control/branch.cc',
  'control/loop.cc',
  'control/nested.cc',
  'dnn/blocked.cc',
  'dnn/convolution.cc',
  'dnn/direct.cc',
  'dnn/matmul.cc',
  'dnn/normalization.cc',
  'dnn/onednn.cc',
  'dnn/pooling.cc',
  'dnn/product.cc',
  'dnn/tied_table.cc',
  'dnn/safeguards.cc',
  'dnn/signal_convolution.cc',
  'elementwise/activation.cc',
  'elementwise/arithmetic.cc',
  'elementwise/cast.cc',
  'elementwise/elementwise.cc',
  'passes/bodies.cc',
  'elementwise/special.cc',
  'lowered/einsum.cc',
  'lowered/functions.cc',
  'lowered/onnx_runtime.cc',
  'passes/coalesce.cc',
  'passes/cut/apply.cc',
  'passes/cut/bands.cc',
  'passes/cut/batch.cc',
  'passes/cut/choose.cc',
  'passes/cut/choose_bands.cc',
  'passes/cut/pieces.cc',
  'passes/cut/rules.cc',
  'passes/element_types.cc',
  'passes/equal_weights.cc',
  'passes/fusion.cc',
  'passes/layout.cc',
  'passes/packing.cc',
  'passes/type_table.cc',
  'quantized/fuse.cc',
  'quantized/integer_gemm.cc',
  'quantized/integer_product.cc',
  'quantized/keep_narrow.cc',
  'quantized/lower.cc',
  'quantized/panel_product.cc',
  'quantized/quantize.cc',
  'recurrent/recurrent.cc',
  'scope/scope_ops.cc',
  'support/bands.cc',
  'signal/signal.cc',
  'support/cuts.cc',
  'support/lowering.cc',
  'support/move.cc',
  'support/rewriter.cc',
  'support/strided.cc',
  'support/support.cc',
  'support/window.cc',
  'tensor/chunks.cc',
  'tensor/generate.cc',
  'tensor/index.cc',
  'tensor/local_norm.cc',
  'tensor/pad.cc',
  'tensor/rearrange.cc',
  'tensor/reduce.cc',
  'tensor/remap.cc',
  'tensor/reshape.cc',
  'tensor/resize.cc',
  'tensor/scan.cc',
  'tensor/select.cc',
  'tensor/slicing.cc',
  'tensorflow/accumulate.cc',
  'tensorflow/arrays.cc',
  'tensorflow/coefficientwise.cc',
  'tensorflow/cross_entropy.cc',
  'tensorflow/decompositions.cc',
  'tensorflow/depthwise_gradients.cc',
  'tensorflow/linear_algebra.cc',
  'tensorflow/lower.cc',
  'tensorflow/per_channel.cc',
  'tensorflow/pooling_gradients.cc',
  'tensorflow/pooling_sequence.cc',
  'tensorflow/windows.cc',
  'vision/sampling.cc',
  'vision/suppression.cc',
)
runtime_deps += [
  declare_dependency(include_directories: 'include'),
  dependency('libhwy', include_type: 'system'),
  dependency('eigen3', include_type: 'system'),
  cpp.find_library('dnnl', has_headers: 'oneapi/dnnl/dnnl.hpp'),
]

# Highway has each of these include itself for every instruction set, so they compile apart.
simd_sources = files(
  'attention/loops.cc',
  'quantized/simd_narrow.cc',
  'support/simd_convolution.cc',
  'support/simd_image.cc',
  'support/simd_math.cc',
  'support/simd_product.cc',
)
simd_lib = static_library('aliquot-simd-static', simd_sources,
                          dependencies: [core_dep, runtime_deps], override_options: ['unity=off'])

runtime_sources += custom_target(
  input: runtime_sources + simd_sources,
  output: 'source_checksum.cc',
  command: ['sh', files('../runtime/weights/checksum_sources.sh'), meson.project_source_root(),
            '@OUTPUT@'],
)

# Nothing calls builtin.cc, which registers the ops, so every object is linked.
runtime_lib = static_library('aliquot-runtime-static', runtime_sources, link_with: simd_lib,
                             cpp_pch: precompiled, dependencies: [core_dep, runtime_deps])
runtime_dep = declare_dependency(link_whole: runtime_lib, dependencies: [core_dep, runtime_deps])

# A library of its own, so that only the programs that want MPI link it.
mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')
collective_sources = files(
  'collective/collective_reduce.cc',
  'collective/job.cc',
  'collective/shared_memory.cc',
  'collective/window_allocator.cc',
  mpi.found() ? 'collective/mpi_peers.cc' : 'collective/no_peers.cc',
)
collective_lib = static_library('aliquot-collective-static', collective_sources,
                                dependencies: [core_dep, runtime_deps, mpi])
collective_dep = declare_dependency(link_whole: collective_lib, dependencies: [runtime_dep, mpi])

if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
  runtime_shared = shared_library('aliquot-runtime', link_whole: runtime_lib,
                                  link_with: core_shared, dependencies: [core_deps, runtime_deps],
                                  kwargs: shared_options)
  pkgconfig.generate(runtime_shared, description: 'Graphs, kernels and the executor',
                     requires: ['aliquot'])
  collective_shared = shared_library('aliquot-collective', link_whole: collective_lib,
                                     link_with: [runtime_shared, core_shared],
                                     dependencies: [core_deps, dependency('openmp'), mpi],
                                     kwargs: shared_options)
  pkgconfig.generate(collective_shared, description: 'CollectiveReduce and the all-reduce over MPI',
                     requires: ['aliquot-runtime'])
endif
