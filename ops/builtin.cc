// Every family of ops, and every pass in the order in which it runs. Each function is defined
// beside its kernels or in passes/, and declared only here, so that adding one compiles little.
#include "aliquot/runtime/kernel.h"
#include "aliquot/runtime/pass.h"
#include "ops/rewrite/rewriter.h"
#include "runtime/graph/missing_ops.h"
#include "runtime/weights/weight_cache.h"

namespace aliquot::ops {

using GraphPass = absl::Status(Graph&, const ModelOptions&);
using NodePass = void(Rewriter&);

void RegisterAccumulation();
void RegisterActivations();
void RegisterArithmetic();
void RegisterArrays();
void RegisterCasts();
void RegisterCoefficientwise();
void RegisterCrossEntropy();
void RegisterDepthwiseGradients();
void RegisterEinsum();
void RegisterFunctions();
void RegisterGenerators();
void RegisterIndexing();
void RegisterIntegerProduct();
void RegisterLinearAlgebra();
void RegisterLocalNorms();
void RegisterNormalizations();
void RegisterOnnxRuntimeOps();
void RegisterPad();
void RegisterPanelProduct();
void RegisterPerChannel();
void RegisterPooling();
void RegisterPoolingGradients();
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
void NoteBuiltinOps(const std::vector<const OpDef*>& earlier);

GraphPass ChainAccumulations;
NodePass ChainVariadicOp;
GraphPass Coalesce;
GraphPass ComputeHalvesInFloat32;
NodePass FuseIntegerProducts;
GraphPass HoldNarrowWeights;
GraphPass KeepChannelsLast;
GraphPass KeepWeightsNarrow;
NodePass LowerBatchNormalization;
GraphPass LowerOps;
GraphPass LowerScopes;
GraphPass LowerTensorFlowOps;
GraphPass MergeEqualWeights;
GraphPass RefuseUnsupportedTypes;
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

GraphPass InlineDecidedBranches;
GraphPass LowerBodies;
GraphPass SimplifyBodies;
}  // namespace control

namespace dnn {
void RegisterBlockedOps();
void RegisterConvolutions();
void RegisterProducts();
void RegisterTiedTables();
std::string DescribePacking();

GraphPass FoldAffineIntoConvs;
NodePass FuseEpilogue;
NodePass FusePatterns;
GraphPass GatherFromProducts;
GraphPass KeepImagesBlocked;
NodePass LowerGemm;
NodePass PackWeights;
}  // namespace dnn

namespace cut {
void RegisterPieces();

GraphPass ChooseCuts;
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
  // dnn/
  dnn::RegisterBlockedOps();
  dnn::RegisterConvolutions();
  dnn::RegisterProducts();
  dnn::RegisterTiedTables();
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
  RegisterPanelProduct();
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

auto OnEachNode(NodePass* visit) {
  return [visit](Graph& graph, const ModelOptions&) { return Rewrite(graph, visit); };
}

// Users place their passes among these by Pass::order, so the numbers stay as they are.
void RegisterPasses() {
  using enum Phase;
  const Pass passes[] = {
      {"lower-bodies", kLower, -100, control::LowerBodies},
      {"lower-scopes", kLower, 0, LowerScopes},
      {"chain-accumulations", kLower, 10, ChainAccumulations},
      {"lower-tensorflow-ops", kLower, 15, LowerTensorFlowOps},
      {"compute-halves-in-float32", kLower, 20, ComputeHalvesInFloat32},
      {"lower-ops", kLower, 30, LowerOps},
      {"lower-attention", kLower, 50, OnEachNode(attention::LowerAttention)},
      // Last, since other lowerings may make ONNX's ops.
      {"chain-variadic-ops", kLower, 100, OnEachNode(ChainVariadicOp)},
      {"lower-batch-normalization", kLower, 100, OnEachNode(LowerBatchNormalization)},
      {"lower-gemm", kLower, 100, OnEachNode(dnn::LowerGemm)},
      {"refuse-unsupported-types", kLower, 900, RefuseUnsupportedTypes},
      {"hold-narrow-weights", kLower, 910, HoldNarrowWeights},
      // Before anything is folded, so that no weight is held twice even for a moment.
      {"merge-equal-weights", kLower, 1000, MergeEqualWeights},
      {"gather-from-products", kLower, 1010, dnn::GatherFromProducts},

      {"inline-constant-branches", kSimplify, -110, control::InlineDecidedBranches},
      {"simplify-bodies", kSimplify, -100, control::SimplifyBodies},
      {"fold-affine-into-conv", kSimplify, 0, dnn::FoldAffineIntoConvs},
      {"keep-weights-narrow", kSimplify, 1, KeepWeightsNarrow},
      {"keep-channels-last", kSimplify, 2, KeepChannelsLast},
      {"fuse-integer-products", kSimplify, 3, OnEachNode(FuseIntegerProducts)},
      {"merge-folded-weights", kSimplify, 5, MergeEqualWeights},
      {"pack-weights", kSimplify, 10, OnEachNode(dnn::PackWeights)},
      {"widen-packed-weights", kSimplify, 11, OnEachNode(WidenPackedWeights)},

      {"inline-decided-branches", kFuse, -100, control::InlineDecidedBranches},
      {"split-merged-heads", kFuse, -30, OnEachNode(attention::SplitMergedHeads)},
      {"fuse-attention", kFuse, -20, OnEachNode(attention::FuseAttention)},
      {"fuse-patterns", kFuse, -10, OnEachNode(dnn::FusePatterns)},
      // After the fusions, which take activations into the nodes before them.
      {"coalesce", kFuse, 1000, Coalesce},

      {"keep-images-blocked", kLayout, 0, dnn::KeepImagesBlocked},
      {"fuse-epilogues", kLayout, 10, OnEachNode(dnn::FuseEpilogue)},

      {"cut", kCut, 0, cut::ChooseCuts},
  };
  for (Pass pass : passes) {
    pass.holds_for_other_sizes = true;  // A graph that is cut is never resized.
    RegisterPass(std::move(pass));
  }
  internal::RegisterPackingCondition(dnn::DescribePacking);
}

const bool kBuiltinsRegistered = (RegisterFamilies(), RegisterPasses(), true);

}  // namespace
}  // namespace aliquot::ops
