// How many bytes a model's weights take, and where they lie.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <thread>

#include <gtest/gtest.h>

#include "aliquot/allocator/limit_allocator.h"
#include "aliquot/runtime/model.h"
#include "runtime/formats/tensor_pool.h"
#include "runtime/weights/graph_image.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

// Small integers, so that products are exact in any order.
float Entry(int64_t row, int64_t column) { return static_cast<float>((row * 7 + column * 3) % 11); }

Tensor Table(int64_t rows, int64_t columns, bool transposed = false) {
  Tensor table = Must(
      Tensor::Allocate(DType::kFloat32, transposed ? Shape{columns, rows} : Shape{rows, columns}));
  float* values = table.data<float>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      values[transposed ? column * rows + row : row * columns + column] = Entry(row, column);
    }
  }
  return table;
}

constexpr int64_t kEntries = 1000;
constexpr int64_t kLength = 125;
constexpr size_t kTableBytes = kEntries * kLength * sizeof(float);

enum class Tie : uint8_t { kTranspose, kGemm, kEqualCopy, kTransposedCopy, kIdentity };

// rows = table[ids], and scores = rows · tableᵀ.
Graph TiedGraph(Tie tie) {
  Graph graph;
  const ValueId ids = graph.AddInput("ids", DType::kInt64, {kAnyDim});
  ValueId table = graph.AddConstant(Table(kEntries, kLength));
  const ValueId rows = graph.AddNode("Gather", {table, ids});
  if (tie == Tie::kEqualCopy) table = graph.AddConstant(Table(kEntries, kLength));
  if (tie == Tie::kIdentity) table = graph.AddNode("Identity", {table});
  const ValueId matrix = tie == Tie::kTransposedCopy
                             ? graph.AddConstant(Table(kEntries, kLength, /*transposed=*/true))
                             : graph.AddNode("Transpose", {table});
  graph.outputs = {rows, tie == Tie::kGemm ? graph.AddNode("Gemm", {rows, table}, {{"transB", 1}})
                                           : graph.AddNode("MatMul", {rows, matrix})};
  return graph;
}

StepStats RunTied(const Model& model) {
  const std::vector<int64_t> ids = {0, 999, 64, -937};
  const StepResult step = Must(model.Run({{"ids", TensorOf<int64_t>({4}, ids)}}));
  std::vector<float> rows, scores;
  for (const int64_t id : ids) {
    const int64_t row = id < 0 ? id + kEntries : id;
    for (int64_t i = 0; i < kLength; ++i) rows.push_back(Entry(row, i));
    float by_residue[11] = {};
    for (int64_t other = 0; other < 11; ++other) {
      for (int64_t i = 0; i < kLength; ++i) by_residue[other] += Entry(row, i) * Entry(other, i);
    }
    for (int64_t other = 0; other < kEntries; ++other) scores.push_back(by_residue[other % 11]);
  }
  EXPECT_EQ(ValuesOf(step.outputs[0]), rows);
  EXPECT_EQ(ValuesOf(step.outputs[1]), scores);
  return step.stats;
}

TEST(Weights, ATiedTableIsHeldOnce) {
  for (const Tie tie :
       {Tie::kTranspose, Tie::kGemm, Tie::kEqualCopy, Tie::kTransposedCopy, Tie::kIdentity}) {
    const Model model = Must(Model::Create(TiedGraph(tie)));
    const size_t bytes = RunTied(model).weight_bytes;
    EXPECT_GE(bytes, kTableBytes);
    EXPECT_LT(bytes, kTableBytes * 1.1);
    EXPECT_TRUE(FailsWith(model.Run({{"ids", TensorOf<int64_t>({1}, {kEntries})}}),
                          "the index 1000 is out of range"));
  }
}

TEST(Weights, ATableThatIsMultipliedAsItIsIsHeldOnce) {
  Graph graph;
  const ValueId table = graph.AddConstant(Table(kLength, kLength));
  const ValueId row = graph.AddNode("Gather", {table, graph.AddInput("id", DType::kInt32, {})});
  graph.outputs = {row, graph.AddNode("MatMul", {row, table})};
  const StepResult step =
      Must(Must(Model::Create(std::move(graph))).Run({{"id", TensorOf<int32_t>({}, {5})}}));
  for (int64_t i = 0; i < kLength; ++i) EXPECT_EQ(step.outputs[0].data<float>()[i], Entry(5, i));
  EXPECT_LT(step.stats.weight_bytes, kLength * kLength * sizeof(float) * 1.1);
}

TEST(Weights, TablesThatDifferInOneElementAreBothKept) {
  Graph graph;
  Tensor other = Table(64, 64);
  other.data<float>()[2000] += 1;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {});
  const ValueId sum = graph.AddNode("Add", {x, graph.AddConstant(std::move(other))});
  graph.outputs = {graph.AddNode("Sub", {sum, graph.AddConstant(Table(64, 64))})};
  const StepResult step = Must(Must(Model::Create(graph)).Run({{"x", TensorOf({}, {0.0F})}}));
  const std::vector<float> difference = ValuesOf(step.outputs[0]);
  EXPECT_EQ(std::accumulate(difference.begin(), difference.end(), 0.0F), 1);
}

TEST(Weights, AMaskFromAShapeLivesInTheArena) {
  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {kAnyDim, kAnyDim});
  const ValueId ones = graph.AddNode("ConstantOfShape", {graph.AddNode("Shape", {x})},
                                     {{"value", TensorOf({1}, {1.0F})}});
  graph.outputs = {
      graph.AddNode("ReduceSum", {graph.AddNode("Mul", {x, graph.AddNode("Trilu", {ones})})})};
  const Tensor square = TensorOf({100, 100}, std::vector(10'000, 1.0F));
  const StepResult step = Must(Must(Model::Create(graph)).Run({{"x", square}}));
  EXPECT_EQ(ValuesOf(step.outputs[0]), std::vector{5050.0F});
  EXPECT_GE(step.stats.arena_bytes, square.bytes());
  EXPECT_LT(step.stats.weight_bytes, 100);
}

TEST(Weights, ComeFromTheirAllocatorAndGoBackWithTheModel) {
  LimitAllocator roomy(DefaultAllocator(), 2 * kTableBytes);
  {
    const Model model = Must(Model::Create(TiedGraph(Tie::kGemm), {.weight_allocator = &roomy}));
    EXPECT_EQ(RunTied(model).weight_bytes, roomy.Stats().live_bytes);
  }
  EXPECT_EQ(roomy.Stats().live_bytes, 0);
  LimitAllocator tight(DefaultAllocator(), kTableBytes / 2);
  EXPECT_TRUE(FailsWith(Model::Create(TiedGraph(Tie::kGemm), {.weight_allocator = &tight}),
                        "the weights take"));
}

TEST(WeightCache, ThreadsThatRaceShareOneFile) {
  const std::string folder = Text(testing::TempDir(), "weights-", getpid());
  const auto load = [&] {
    const Model model = Must(Model::Create(TiedGraph(Tie::kTranspose), {.cache_dir = folder}));
    const StepStats stats = RunTied(model);
    EXPECT_EQ(model.warnings(), std::vector<std::string>());
    EXPECT_EQ(stats.weight_bytes, 0);
    EXPECT_GE(stats.mapped_bytes, kTableBytes);
  };
  std::thread other(load);
  load();
  other.join();
  EXPECT_EQ(std::filesystem::remove_all(folder), 2);  // With the folder itself.
}

TEST(WeightCache, ALoadThatWaitsForAnotherWriterCanBeStopped) {
  const std::string folder = Text(testing::TempDir(), "waiting-", getpid());
  Must(Model::Create(TiedGraph(Tie::kGemm), {.cache_dir = folder}));
  const std::string file = std::filesystem::directory_iterator(folder)->path();
  std::filesystem::rename(file, file + ".part");
  const int lock = open((file + ".part").c_str(), O_RDONLY);
  ASSERT_EQ(flock(lock, LOCK_EX), 0);
  {
    const std::jthread loader([&](const std::stop_token& stop) {
      EXPECT_TRUE(absl::IsCancelled(
          Model::Create(TiedGraph(Tie::kGemm), {.cache_dir = folder, .stop = stop}).status()));
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  close(lock);
  EXPECT_EQ(std::filesystem::remove_all(folder), 2);  // The other's draft is still there.
}

Tensor ReadNarrow(const std::vector<float>& values) {
  const internal::InputFile file(std::as_bytes(std::span(values)));
  return Must(internal::TensorPool(DefaultAllocator())
                  .Read(file, 0, DType::kFloat32, {std::ssize(values)}, {.narrow = true}));
}

TEST(TensorPool, NarrowsEveryFiniteHalfAndNothingElse) {
  std::vector<float> halves, brains;
  std::vector<uint16_t> half_bits;
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    brains.push_back(std::bit_cast<float>(bits << 16));
    const int exponent = static_cast<int>(bits >> 10) % 32;
    if (exponent == 31) continue;
    const auto digits = static_cast<float>(bits % 1024 + (exponent > 0 ? 1024 : 0));
    halves.push_back(std::ldexp(bits >> 15 ? -digits : digits, std::max(exponent, 1) - 25));
    half_bits.push_back(bits);
  }
  EXPECT_EQ(ReadNarrow(brains).dtype(), DType::kBfloat16);
  const Tensor narrow = ReadNarrow(halves);
  ASSERT_EQ(narrow.dtype(), DType::kFloat16);
  EXPECT_EQ(std::memcmp(narrow.raw(), half_bits.data(), narrow.bytes()), 0);
  for (const float inexact : {65536.0F, 0x1p-25F, 0x3p-25F, 1 + 0x1p-11F, 0x1p-140F, NAN}) {
    halves.back() = inexact;
    EXPECT_EQ(ReadNarrow(halves).dtype(), DType::kFloat32) << inexact;
  }
}

TEST(WeightCache, AnImageKeepsEveryPartOfAGraph) {
  Graph body;
  body.outputs = {body.AddConstant(TensorOf<uint8_t>({3}, {1, 2, 3}), "inner")};
  internal::PackedGraph packed{.outputs = {{"y", DType::kBool, Shape{kAnyDim}, {"n"}}},
                               .metadata = {{"a", "b"}, {"c", ""}}};
  const Attributes attributes = {{"a", 1},           {"b", 2.5F},         {"c", "text"},
                                 {"d", Ints{4}},     {"e", Floats{5, 6}}, {"f", Shapes{{7}, {}}},
                                 {"g", Table(2, 3)}, {"h", Table(0, 3)}};
  const ValueId x = packed.graph.AddInput("x", DType::kBool, {kAnyDim});
  packed.graph.outputs = {packed.graph.AddNode("If", {x, kNoValue}, attributes)};
  packed.graph.nodes[0].bodies = {std::make_shared<Graph>(body)};

  const internal::GraphImage image = internal::EncodeGraph(packed);
  Tensor data = Must(Tensor::Allocate(DType::kUint8, {static_cast<int64_t>(image.data_bytes)}));
  for (const auto& [offset, tensor] : image.pieces) {
    std::copy_n(tensor->raw(), tensor->bytes(), data.raw() + offset);
  }
  const auto decode = [&](size_t index_bytes, size_t data_bytes) {
    return internal::DecodeGraph({image.index.data(), index_bytes}, {data.raw(), data_bytes}, {});
  };
  const internal::PackedGraph read = decode(image.index.size(), data.bytes()).value();
  EXPECT_EQ(internal::EncodeGraph(read).index, image.index);
  EXPECT_EQ(read.metadata, packed.metadata);
  EXPECT_TRUE(read.graph.nodes[0].attributes == attributes);
  EXPECT_EQ(ValuesOf<uint8_t>(read.graph.nodes[0].bodies[0]->values[0].constant),
            (std::vector<uint8_t>{1, 2, 3}));
  EXPECT_FALSE(decode(image.index.size() - 1, data.bytes()));
  EXPECT_FALSE(decode(image.index.size(), data.bytes() - 1));
}

}  // namespace
}  // namespace aliquot
