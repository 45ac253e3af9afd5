// Trains a classifier on every rank of `mpirun -n N`, each with its share of one batch.
#include <aliquot/allocator/status.h>
#include <aliquot/ops/collective/job.h>
#include <aliquot/runtime/model.h>

#include <cmath>
#include <cstdio>
#include <random>

namespace {

using namespace aliquot;

constexpr int64_t kBatch = 240;
constexpr int64_t kHidden = 32;
constexpr int64_t kClasses = 3;
constexpr int kSteps = 200;
constexpr float kLearningRate = 0.5F;

const std::vector<std::pair<std::string, Shape>> kWeights = {
    {"w1", {2, kHidden}}, {"b1", {kHidden}}, {"w2", {kHidden, kClasses}}, {"b2", {kClasses}}};

// One step of gradient descent. Its outputs are the new weights, and then the loss.
absl::StatusOr<Graph> TrainingStep(int64_t rows, int ranks) {
  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {rows, 2});
  const ValueId labels = graph.AddInput("labels", DType::kInt32, {rows});
  std::vector<ValueId> w;
  w.reserve(kWeights.size());
  for (const auto& [name, shape] : kWeights) {
    w.push_back(graph.AddInput(name, DType::kFloat32, shape));
  }

  const ValueId hidden = graph.AddNode("Relu", {graph.AddNode("Gemm", {x, w[0], w[1]})});
  const ValueId logits = graph.AddNode("Gemm", {hidden, w[2], w[3]});
  const std::vector<ValueId> entropy =
      graph.AddNodeWithOutputs(2, "SparseSoftmaxCrossEntropyWithLogits", {logits, labels});

  const ValueId dlogits = entropy[1];
  const ValueId dhidden =
      graph.AddNode("ReluGrad", {graph.AddNode("Gemm", {dlogits, w[2]}, {{"transB", 1}}), hidden});
  const std::vector<ValueId> gradients = {graph.AddNode("Gemm", {x, dhidden}, {{"transA", 1}}),
                                          graph.AddNode("BiasAddGrad", {dhidden}),
                                          graph.AddNode("Gemm", {hidden, dlogits}, {{"transA", 1}}),
                                          graph.AddNode("BiasAddGrad", {dlogits})};

  // Five reductions are written here. The model runs one, on a backing in which they are all born.
  const auto sum_over_ranks = [&](ValueId value) {
    return graph.AddNode("CollectiveReduce", {value},
                         {{"group_size", ranks}, {"instance_key", std::ssize(graph.outputs)}});
  };
  ALIQUOT_ASSIGN_OR_RETURN(Tensor rate, Tensor::FromValues<float>({}, {kLearningRate / kBatch}));
  const ValueId step_size = graph.AddConstant(std::move(rate));
  for (size_t i = 0; i < w.size(); ++i) {
    const ValueId change = graph.AddNode("Mul", {sum_over_ranks(gradients[i]), step_size});
    graph.outputs.push_back(graph.AddNode("Sub", {w[i], change}));
  }
  graph.outputs.push_back(sum_over_ranks(graph.AddNode("ReduceSum", {entropy[0]})));
  return graph;
}

// The same weights on every rank, and this rank's points on three interleaved spirals.
absl::StatusOr<Feeds> FirstFeeds(int64_t rows, int rank) {
  Feeds feeds;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the ranks must agree.
  for (const auto& [name, shape] : kWeights) {
    ALIQUOT_ASSIGN_OR_RETURN(feeds[name], Tensor::Allocate(DType::kFloat32, shape));
    for (float& weight : feeds[name].values<float>()) weight = random() % 2001 / 2000.0F - 0.5F;
  }
  std::vector<float> points;
  std::vector<int32_t> labels;
  for (int64_t i = rank * rows; i < (rank + 1) * rows; ++i) {
    const float radius = 0.2F + 1.8F * i / kBatch;
    const float angle = 2.094F * labels.emplace_back(i % kClasses) + 1.5F * radius;
    points.insert(points.end(), {radius * std::cos(angle), radius * std::sin(angle)});
  }
  ALIQUOT_ASSIGN_OR_RETURN(feeds["x"], Tensor::FromValues({rows, 2}, points));
  ALIQUOT_ASSIGN_OR_RETURN(feeds["labels"], Tensor::FromValues({rows}, labels));
  return feeds;
}

absl::Status Train(Job& job) {
  if (kBatch % job.size() != 0) return Invalid("the number of ranks must divide ", kBatch);
  const int64_t rows = kBatch / job.size();
  ALIQUOT_ASSIGN_OR_RETURN(Graph graph, TrainingStep(rows, job.size()));
  ALIQUOT_ASSIGN_OR_RETURN(const Model model,
                           Model::Create(std::move(graph), {.allocator = &job.allocator()}));
  ALIQUOT_ASSIGN_OR_RETURN(Feeds feeds, FirstFeeds(rows, job.rank()));
  for (int step = 0; step <= kSteps; ++step) {
    ALIQUOT_ASSIGN_OR_RETURN(const StepResult result, model.Run(feeds));
    for (size_t i = 0; i < kWeights.size(); ++i) feeds[kWeights[i].first] = result.outputs[i];
    if (job.rank() == 0 && step % 50 == 0) {
      std::printf("step %3d  loss %.5f  collectives %d  copied bytes %zu\n", step,
                  *result.outputs.back().data<float>() / kBatch,
                  static_cast<int>(result.stats.collectives), result.stats.copied_bytes);
    }
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::StatusOr<std::unique_ptr<Job>> job = Job::Start();
  const absl::Status status = job.ok() ? (*job)->Finish(Train(**job)) : job.status();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
