// Every family of ops, and every pass in the order in which it runs. Each function is defined
// beside its kernels or in passes/, and declared only here, so that adding one compiles little.
#include "aliquot/runtime/kernel.h"
#include "ops/rewrite/rewriter.h"
#include "runtime/graph/missing_ops.h"
#include "runtime/weights/weight_cache.h"

namespace aliquot::ops {

using GraphPass = absl::Status(Graph&, const ModelOptions&);
using InputPass = absl::Status(internal::PassInput&);
using NodePass = void(Rewriter&);

void RegisterAccumulation();
void RegisterActivations();
void RegisterArithmetic();
void RegisterArrays();
void RegisterBlockedOps();
void RegisterCasts();
void RegisterCoefficientwise();
void RegisterConvolutions();
void RegisterCrossEntropy();
void RegisterDepthwiseGradients();
void RegisterEinsum();
void RegisterFunctions();
void RegisterGenerators();
void RegisterIndexing();
void RegisterIntegerProduct();
void RegisterLinear();
void RegisterLinearAlgebra();
void RegisterLocalNorms();
void RegisterNibbles();
void RegisterNormalizations();
void RegisterOnnxRuntimeOps();
void RegisterPad();
void RegisterPerChannel();
void RegisterPooling();
void RegisterPoolingGradients();
void RegisterProducts();
void RegisterQuantization();
void RegisterQuantizedForms();
void RegisterRearrangements();
void RegisterRecurrence();
void RegisterReductions();
void RegisterReshapes();
void RegisterResize();
void RegisterSampling();
void RegisterScans();
void RegisterScopeOps();
void RegisterSelection();
void RegisterSignalOps();
void RegisterSlicing();
void RegisterSpecialFunctions();
void RegisterSuppression();
void RegisterTensorFlowLowerings();
void RegisterTiedTables();
void NoteBuiltinOps(const std::vector<const OpDef*>& earlier);
std::string DescribePacking();

GraphPass ChainAccumulations;
NodePass ChainVariadicOp;
GraphPass Coalesce;
GraphPass ComputeHalvesInFloat32;
InputPass FoldAffineIntoConvs;
NodePass FuseEpilogue;
NodePass FuseIntegerProducts;
NodePass FusePatterns;
GraphPass GatherFromProducts;
GraphPass HoldNarrowWeights;
GraphPass KeepChannelsLast;
InputPass KeepImagesBlocked;
NodePass KeepNibblesPacked;
GraphPass KeepWeightsNarrow;
NodePass LowerBatchNormalization;
NodePass LowerGemm;
GraphPass LowerOps;
GraphPass LowerScopes;
GraphPass LowerTensorFlowOps;
NodePass MendSpectralPhase;
GraphPass MergeEqualWeights;
NodePass PackWeights;
GraphPass RefuseUnsupportedTypes;
GraphPass StaggerTiles;
NodePass UnflattenSoftmax;
NodePass WidenPackedWeights;

namespace attention {
void RegisterAttention();
void RegisterCacheWrites();
void RegisterRotaryEmbedding();

NodePass FuseAttention;
NodePass LowerAttention;
NodePass SplitMergedHeads;
}  // namespace attention

namespace control {
void RegisterIf();
void RegisterLoops();

InputPass LowerBodies;
InputPass SimplifyBodies;
}  // namespace control

namespace cut {
void RegisterPieces();

InputPass ChooseCuts;
}  // namespace cut

namespace {

void RegisterFamilies() {
  const std::vector<const OpDef*> earlier = RegisteredOps();
  // elementwise/
  RegisterActivations();
  RegisterArithmetic();
  RegisterCasts();
  RegisterSpecialFunctions();
  // tensor/
  RegisterGenerators();
  RegisterIndexing();
  RegisterLocalNorms();
  RegisterPad();
  RegisterRearrangements();
  RegisterReductions();
  RegisterReshapes();
  RegisterResize();
  RegisterScans();
  RegisterSelection();
  RegisterSlicing();
  // convolution/, product/, normalization/ and pooling/
  RegisterBlockedOps();
  RegisterConvolutions();
  RegisterProducts();
  RegisterLinear();
  RegisterTiedTables();
  RegisterNormalizations();
  RegisterPooling();
  // attention/
  attention::RegisterAttention();
  attention::RegisterCacheWrites();
  // control/, and the loop of a cut.
  control::RegisterIf();
  control::RegisterLoops();
  cut::RegisterPieces();
  attention::RegisterRotaryEmbedding();
  // lowered/
  RegisterEinsum();
  RegisterFunctions();
  RegisterOnnxRuntimeOps();
  // quantized/
  RegisterIntegerProduct();
  RegisterNibbles();
  RegisterQuantization();
  RegisterQuantizedForms();
  // recurrent/, signal/ and vision/
  RegisterRecurrence();
  RegisterSignalOps();
  RegisterSampling();
  RegisterSuppression();
  // scope/
  RegisterScopeOps();
  // tensorflow/
  RegisterAccumulation();
  RegisterArrays();
  RegisterCoefficientwise();
  RegisterCrossEntropy();
  RegisterDepthwiseGradients();
  RegisterLinearAlgebra();
  RegisterPerChannel();
  RegisterPoolingGradients();
  RegisterTensorFlowLowerings();
  NoteBuiltinOps(earlier);
  // Those that have a pass of their own.
  for (const char* op : {"Attention", "BatchNormalization", "Gemm", "Mean", "Sum",
                         "com.microsoft.GroupQueryAttention"}) {
    internal::NoteLoweredOp(op);
  }
}

auto OnGraph(GraphPass* run) {
  return [run](internal::PassInput& input) { return run(input.graph(), *input.context().options); };
}

auto OnEachNode(NodePass* visit) {
  return [visit](internal::PassInput& input) { return Rewrite(input, visit, /*remembers=*/false); };
}

// Users place their passes among these by Pass::order, so the numbers stay as they are.
void RegisterPasses() {
  using enum Phase;
  const internal::RegisteredPass passes[] = {
      {"lower-bodies", kLower, -100, control::LowerBodies},
      {"lower-scopes", kLower, 0, OnGraph(LowerScopes)},
      {"chain-accumulations", kLower, 10, OnGraph(ChainAccumulations)},
      {"lower-tensorflow-ops", kLower, 15, OnGraph(LowerTensorFlowOps)},
      {"compute-halves-in-float32", kLower, 20, OnGraph(ComputeHalvesInFloat32)},
      {"lower-ops", kLower, 30, OnGraph(LowerOps)},
      {"lower-attention", kLower, 50, OnEachNode(attention::LowerAttention)},
      // Last, since other lowerings may make ONNX's ops.
      {"chain-variadic-ops", kLower, 100, OnEachNode(ChainVariadicOp)},
      {"lower-batch-normalization", kLower, 100, OnEachNode(LowerBatchNormalization)},
      {"lower-gemm", kLower, 100, OnEachNode(LowerGemm)},
      {"keep-nibbles-packed", kLower, 110, OnEachNode(KeepNibblesPacked)},
      {"refuse-unsupported-types", kLower, 900, OnGraph(RefuseUnsupportedTypes)},
      {"hold-narrow-weights", kLower, 910, OnGraph(HoldNarrowWeights)},
      // Before anything is folded, so that no weight is held twice even for a moment.
      {"merge-equal-weights", kLower, 1000, OnGraph(MergeEqualWeights)},
      {"gather-from-products", kLower, 1010, OnGraph(GatherFromProducts)},

      {"simplify-bodies", kSimplify, -100, control::SimplifyBodies},
      {"mend-spectral-phase", kSimplify, -10, OnEachNode(MendSpectralPhase)},
      {"fold-affine-into-conv", kSimplify, 0, FoldAffineIntoConvs},
      {"keep-weights-narrow", kSimplify, 1, OnGraph(KeepWeightsNarrow)},
      {"keep-channels-last", kSimplify, 2, OnGraph(KeepChannelsLast)},
      {"fuse-integer-products", kSimplify, 3, OnEachNode(FuseIntegerProducts)},
      {"merge-folded-weights", kSimplify, 5, OnGraph(MergeEqualWeights)},
      {"pack-weights", kSimplify, 10, OnEachNode(PackWeights)},
      {"widen-packed-weights", kSimplify, 11, OnEachNode(WidenPackedWeights)},
      {"stagger-tiles", kSimplify, 12, OnGraph(StaggerTiles)},

      {"unflatten-softmax", kFuse, -40, OnEachNode(UnflattenSoftmax)},
      {"split-merged-heads", kFuse, -30, OnEachNode(attention::SplitMergedHeads)},
      {"fuse-attention", kFuse, -20, OnEachNode(attention::FuseAttention)},
      {"fuse-patterns", kFuse, -10, OnEachNode(FusePatterns)},
      // After the fusions, which take activations into the nodes before them.
      {"coalesce", kFuse, 1000, OnGraph(Coalesce)},

      {"keep-images-blocked", kLayout, 0, KeepImagesBlocked},
      {"fuse-epilogues", kLayout, 10, OnEachNode(FuseEpilogue)},

      {"cut", kCut, 0, cut::ChooseCuts},
  };
  for (const internal::RegisteredPass& pass : passes) internal::AddPass(pass);
  internal::RegisterPackingCondition(DescribePacking);
}

const bool kBuiltinsRegistered = (RegisterFamilies(), RegisterPasses(), true);

}  // namespace
}  // namespace aliquot::ops
