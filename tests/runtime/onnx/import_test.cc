#include "aliquot/runtime/onnx/import.h"

#include <filesystem>
#include <fstream>
#include <numeric>

#include <google/protobuf/text_format.h>

#include "aliquot/runtime/model.h"
#include "runtime/formats/npy.h"
#include "runtime/formats/onnx/proto_file.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

namespace fs = std::filesystem;
using Values = std::vector<float>;
using namespace std::string_literals;

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// A model with the output "y".
onnx::ModelProto ModelOf(int opset, const std::string& graph, int ir_version = 8) {
  return FromText<onnx::ModelProto>(Text("ir_version: ", ir_version, " opset_import { version: ",
                                         opset, "} graph { output { name: 'y' } ", graph, "}"));
}

std::string Input(const char* name, DType dtype = DType::kFloat32) {
  return Text("input { name: '", name,
              "' type { tensor_type { elem_type: ", static_cast<int>(dtype), " } } } ");
}

class OnnxFiles : public testing::Test {
 protected:
  void SetUp() override {
    folder_ = testing::TempDir() + "aliquot-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  }
  void TearDown() override { fs::remove_all(folder_); }

  std::string Path(const std::string& name) const {
    const fs::path path = folder_ + "/" + name;
    fs::create_directories(path.parent_path());
    return path;
  }
  std::string Write(const std::string& name, const std::string& bytes) const {
    std::ofstream(Path(name), std::ios::binary) << bytes;
    return Path(name);
  }

  static absl::StatusOr<Tensor> RunFile(const std::string& path, const Feeds& feeds = {}) {
    ALIQUOT_ASSIGN_OR_RETURN(Graph graph, ImportOnnx(path));
    ALIQUOT_ASSIGN_OR_RETURN(const Model model, Model::Create(std::move(graph)));
    ALIQUOT_ASSIGN_OR_RETURN(const StepResult result, model.Run(feeds));
    return result.outputs[0];
  }
  absl::StatusOr<Tensor> Evaluate(const onnx::ModelProto& model, const Feeds& feeds = {}) const {
    return RunFile(Write("model/model.onnx", model.SerializeAsString()), feeds);
  }
  // One node from "x" to "y".
  absl::StatusOr<Tensor> Apply(int opset, const std::string& node, const Tensor& x) const {
    return Evaluate(
        ModelOf(opset, Input("x", x.dtype()) + "node { input: 'x' output: 'y' " + node + "}"),
        {{"x", x}});
  }
  absl::StatusOr<Tensor> Load(const onnx::TensorProto& proto) const {
    return ReadOnnxTensor(Write("tensor.pb", proto.SerializeAsString()));
  }
  absl::StatusOr<Tensor> Load(const std::string& text) const {
    return Load(FromText<onnx::TensorProto>(text));
  }
  absl::StatusOr<Tensor> LoadNpy(const std::string& header, const std::string& data) const {
    const std::string start = "\x93NUMPY\2\0"s + BytesOf<uint32_t>({uint32_t(header.size())});
    return internal::ReadNpy(Write("array.npy", start + header + data));
  }

 private:
  std::string folder_;
};

// Its output is two floats of external data.
onnx::ModelProto External(const std::string& location, const std::string& more = "") {
  return ModelOf(17, Text("initializer { name: 'y' data_type: 1 dims: 2 data_location: EXTERNAL ",
                          "external_data { key: 'location' value: '", location, "' } ", more, "}"));
}

TEST_F(OnnxFiles, ReadsEveryKindOfValues) {
  EXPECT_EQ(ValuesOf(Must(Load("data_type: 1 dims: 2 float_data: [1, 2]"))), (Values{1, 2}));
  EXPECT_EQ(ValuesOf<int8_t>(Must(Load("data_type: 3 dims: 2 int32_data: [-1, 2]"))),
            (std::vector<int8_t>{-1, 2}));
  EXPECT_EQ(ValuesOf<uint32_t>(Must(Load("data_type: 12 dims: 2 uint64_data: [7, 8]"))),
            (std::vector<uint32_t>{7, 8}));
  EXPECT_EQ(Must(Load("data_type: 9 raw_data: '\\x07'")).raw()[0], std::byte{1});

  Values many(5000);
  std::iota(many.begin(), many.end(), 0.0F);
  auto large = FromText<onnx::TensorProto>("data_type: 1 dims: 5000");
  large.mutable_float_data()->Add(many.begin(), many.end());
  EXPECT_EQ(ValuesOf(Must(Load(large))), many);
  large.set_data_type(onnx::TensorProto::INT32);
  EXPECT_TRUE(FailsWith(Load(large), "not of its type"));
  large = FromText<onnx::TensorProto>("data_type: 1 dims: 5000");
  large.set_raw_data(BytesOf(many));
  EXPECT_EQ(ValuesOf(Must(Load(large))), many);
  large.set_dims(0, 5001);
  EXPECT_TRUE(FailsWith(Load(large), "takes 20004 bytes, but its data has 20000"));
}

TEST_F(OnnxFiles, RefusesMalformedTensors) {
  EXPECT_TRUE(FailsWith(Load("data_type: 1 dims: 3 float_data: [1, 2]"), "its data has 8"));
  EXPECT_TRUE(FailsWith(Load("data_type: 1 dims: [4294967296, 4294967296]"), "overflow"));
  EXPECT_TRUE(FailsWith(Load("data_type: 1 dims: -1"), "negative"));
  EXPECT_TRUE(FailsWith(Load("data_type: 8 string_data: 'a'"), "strings"));
  EXPECT_TRUE(FailsWith(ReadOnnxTensor(Path("absent.pb")), "absent.pb: cannot open it"));
  EXPECT_TRUE(FailsWith(ImportOnnx(Path("")), "not a regular file"));
}

TEST_F(OnnxFiles, RefusesAModelCutAnywhere) {
  onnx::ModelProto model = ModelOf(17, "initializer { name: 'y' data_type: 1 dims: 1100 }");
  model.mutable_graph()->mutable_initializer(0)->set_raw_data(BytesOf(Values(1100)));
  const std::string bytes = model.SerializeAsString();
  ASSERT_TRUE(ImportOnnx(Write("cut.onnx", bytes)).ok());
  for (size_t size = 0; size < bytes.size(); size += size > 40 && size < 4300 ? 100 : 1) {
    EXPECT_TRUE(FailsWith(ImportOnnx(Write("cut.onnx", bytes.substr(0, size))), "truncated"))
        << size;
  }
}

TEST_F(OnnxFiles, ReadsExternalData) {
  Write("model/data/weights", BytesOf<float>({1, 2, 3}));
  const auto at = [&](const char* key, const char* value) {
    return Evaluate(
        External("data/weights", Text("external_data { key: '", key, "' value: '", value, "' }")));
  };
  EXPECT_EQ(ValuesOf(Must(at("offset", "4"))), (Values{2, 3}));
  EXPECT_TRUE(FailsWith(at("offset", "8"), "truncated"));
  EXPECT_TRUE(FailsWith(at("offset", "18446744073709551615"), "truncated"));
  EXPECT_TRUE(FailsWith(at("offset", "-4"), "the offset '-4'"));
  EXPECT_TRUE(FailsWith(at("length", "12"), "takes 8 bytes"));
  EXPECT_TRUE(FailsWith(Evaluate(External("absent")), "'absent': cannot open it"));
}

TEST_F(OnnxFiles, ExternalDataStaysInTheFolder) {
  const std::string outside = Write("model-other/weights", BytesOf<float>({1, 2}));
  fs::create_symlink(outside, Path("model/link"));
  fs::create_symlink("../model-other", Path("model/folder"));
  for (const std::string& location :
       {"../model-other/weights"s, outside, "link"s, "folder/weights"s}) {
    EXPECT_TRUE(FailsWith(Evaluate(External(location)), "leaves the model's folder")) << location;
  }
}

TEST_F(OnnxFiles, FollowsLinksIntoACache) {
  fs::create_symlink(Write("blobs/1", External("weights").SerializeAsString()),
                     Path("v1/model.onnx"));
  fs::create_symlink(Write("blobs/2", BytesOf<float>({1, 2})), Path("v1/weights"));
  EXPECT_EQ(ValuesOf(Must(RunFile(Path("v1/model.onnx")))), (Values{1, 2}));
}

TEST_F(OnnxFiles, NamesAllMissingOps) {
  const std::string nodes =
      "node { op_type: 'Zig' input: 'x' output: 'a' }"
      "node { op_type: 'Relu' domain: 'com.example' input: 'a' output: 'y' }";
  const char* const kMessage = "unsupported ops: Zig, com.example.Relu";
  EXPECT_TRUE(FailsWith(Evaluate(ModelOf(17, Input("x") + nodes)), kMessage));
  EXPECT_TRUE(FailsWith(Evaluate(ModelOf(17, Input("x", DType{8}) + nodes)), kMessage));
  EXPECT_TRUE(FailsWith(Evaluate(ModelOf(99, Input("x") + nodes)), "opset 99"));
}

TEST_F(OnnxFiles, IgnoresNoAttribute) {
  for (const char* name : {"slope", "_slope"}) {
    const std::string node =
        Text("op_type: 'Relu' attribute { name: '", name, "' type: INT i: 1 }");
    EXPECT_TRUE(
        FailsWith(Apply(17, node, TensorOf({1}, {1.0F})), Text("'", name, "' is not supported")));
  }
}

TEST_F(OnnxFiles, ListedInitializersAreDefaults) {
  const std::string graph = Input("x") +
                            "initializer { name: 'x' data_type: 1 float_data: 2 }"
                            "node { op_type: 'Neg' input: 'x' output: 'y' }";
  const Feeds feeds = {{"x", TensorOf({}, {5.0F})}};
  EXPECT_EQ(ValuesOf(Must(Evaluate(ModelOf(17, graph)))), Values{-2});
  EXPECT_EQ(ValuesOf(Must(Evaluate(ModelOf(17, graph), feeds))), Values{-5});
  EXPECT_EQ(ValuesOf(Must(Evaluate(ModelOf(9, graph, 3)))), Values{-2});
  EXPECT_FALSE(Evaluate(ModelOf(9, graph, 3), feeds).ok());
}

TEST_F(OnnxFiles, BytesGiveTheSameModelAsTheirFileAndShareItsCache) {
  onnx::ModelProto proto = ModelOf(17, Input("x") + R"(
      node { op_type: 'Neg' input: 'x' output: 'y' } node { op_type: 'Abs' input: 'x' output: 'z' }
      output { name: 'z' type { tensor_type { elem_type: 1 shape {
          dim { dim_param: 'n' } dim { dim_value: 1 } } } } })");
  *proto.add_metadata_props() = FromText<onnx::StringStringEntryProto>("key: 'a' value: 'b'");
  const std::string bytes = proto.SerializeAsString();
  const auto check = [](const Model& model) {
    EXPECT_EQ(model.metadata(), (Metadata{{"a", "b"}}));
    ASSERT_EQ(model.outputs().size(), 2);
    const Model::Output &y = model.outputs()[0], &z = model.outputs()[1];
    EXPECT_TRUE(y.name == "y" && !y.dtype && !y.shape);
    EXPECT_TRUE(z.name == "z" && z.dtype == DType::kFloat32 && z.shape == Shape({kAnyDim, 1}));
    EXPECT_EQ(z.dim_names, (std::vector<std::string>{"n", ""}));
    EXPECT_EQ(ValuesOf(Must(model.Run({{"x", TensorOf({1, 1}, {5.0F})}})).outputs[0]), Values{-5});
  };
  for (const std::string& cache : {""s, Path("cache")}) {
    check(Must(Model::LoadBytes(as_bytes(std::span(bytes)), {.cache_dir = cache})));
    check(Must(Model::Load(Write("model.onnx", bytes), {.cache_dir = cache})));
  }
  EXPECT_EQ(fs::remove_all(Path("cache")), 2);  // With the folder itself.
}

TEST_F(OnnxFiles, BytesThatAreNoWholeModelSayWhy) {
  const std::string external = ModelOf(17, R"(initializer { name: 'y' data_type: 1
      data_location: EXTERNAL external_data { key: 'location' value: 'w' } })")
                                   .SerializeAsString();
  for (const std::string& cache : {""s, Path("cache")}) {
    const auto load = [&](const std::string& bytes) {
      return Model::LoadBytes(as_bytes(std::span(bytes)), {.cache_dir = cache});
    };
    EXPECT_TRUE(FailsWith(load(""), "not an ONNX model"));
    EXPECT_TRUE(FailsWith(load("version https://git-lfs.github.com"), "Git LFS pointer"));
    EXPECT_TRUE(FailsWith(load(external), "give its path"));
  }
}

TEST_F(OnnxFiles, UpgradesOldForms) {
  const Tensor zeros = TensorOf({1, 2, 2}, Values(4));
  EXPECT_EQ(ValuesOf(Must(Apply(11, "op_type: 'Softmax'", zeros))), Values(4, 0.25));
  EXPECT_EQ(ValuesOf(Must(Apply(13, "op_type: 'Softmax'", zeros))), Values(4, 0.5));

  const Tensor x = TensorOf<double>({3}, {1, 2, 3});
  const auto apply = [&](const char* op, const char* attributes) {
    const Tensor y = Must(Apply(8, Text("op_type: '", op, "' attribute [", attributes, "]"), x));
    return Values(y.values<double>().begin(), y.values<double>().end());
  };
  EXPECT_EQ(apply("Clip", "{ name: 'max' type: FLOAT f: 2 }"), (Values{1, 2, 2}));
  EXPECT_EQ(
      apply("Pad", "{ name: 'pads' type: INTS ints: [1, 0] }, { name: 'value' type: FLOAT f: 9 }"),
      (Values{9, 1, 2, 3}));
  EXPECT_EQ(
      apply("Slice", "{ name: 'starts' type: INTS ints: 1 }, { name: 'ends' type: INTS ints: 9 }"),
      (Values{2, 3}));
  EXPECT_EQ(apply("ReduceSum", "{ name: 'axes' type: INTS ints: 0 }"), Values{6});
  EXPECT_EQ(apply("Upsample", "{ name: 'scales' type: FLOATS floats: 2 }"),
            (Values{1, 1, 2, 2, 3, 3}));
}

TEST_F(OnnxFiles, NpyRoundTrips) {
  for (const Tensor& tensor :
       {TensorOf({}, {7.0F}), TensorOf({2, 0}, Values()), TensorOf({1, 2}, Values{1, 2})}) {
    Must(internal::WriteNpy(Path("a.npy"), tensor));
    const Tensor back = Must(internal::ReadNpy(Path("a.npy")));
    EXPECT_EQ(back.shape(), tensor.shape());
    EXPECT_EQ(ValuesOf(back), ValuesOf(tensor));
  }
  EXPECT_TRUE(FailsWith(internal::WriteNpy(Path(""), TensorOf({}, {7.0F})), "cannot write it"));
}

TEST_F(OnnxFiles, NpyInOtherOrders) {
  const Tensor tensor = Must(LoadNpy("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }",
                                     "\0\1\0\4\0\2\0\5\0\3\0\6"s));
  EXPECT_EQ(tensor.shape(), (Shape{2, 3}));
  EXPECT_EQ(ValuesOf<int16_t>(tensor), (std::vector<int16_t>{1, 2, 3, 4, 5, 6}));
}

TEST_F(OnnxFiles, NpyRefusals) {
  const auto load = [&](const char* type, const char* shape) {
    return LoadNpy(Text("{'descr': ", type, ", 'fortran_order': False, 'shape': ", shape, "}"),
                   "1234");
  };
  EXPECT_TRUE(load("'<f4'", "(1,)").ok());
  EXPECT_TRUE(FailsWith(load("'<f4'", "(1000000000000,)"), "truncated"));
  EXPECT_TRUE(FailsWith(load("'<f4'", "(x,)"), "not a size"));
  EXPECT_TRUE(FailsWith(load("'|O'", "(1,)"), "'|O' is not supported"));
  EXPECT_TRUE(FailsWith(load("[('a', '<f4')]", "(1,)"), "plain numbers"));
  EXPECT_TRUE(FailsWith(internal::ReadNpy(Write("text.npy", "1, 2, 3, 4")), "not a .npy file"));
}

}  // namespace
}  // namespace aliquot
