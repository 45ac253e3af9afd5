#include <algorithm>
#include <cstdlib>
#include <thread>

#define ONNX_ML 1
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <onnx/onnx_pb.h>

#include "aliquot/bindings/model.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// present = Concat(past, x) along axis 1, and y = op(present).
std::string ListModel(const char* op = "Neg") {
  onnx::ModelProto model;
  model.set_ir_version(8);
  model.add_opset_import()->set_version(17);
  onnx::StringStringEntryProto& entry = *model.add_metadata_props();
  entry.set_key("voice");
  entry.set_value("alto");
  onnx::GraphProto& graph = *model.mutable_graph();
  const auto declare = [](onnx::ValueInfoProto* value, const char* name) {
    value->set_name(name);
    onnx::TypeProto::Tensor& type = *value->mutable_type()->mutable_tensor_type();
    type.set_elem_type(onnx::TensorProto::FLOAT);
    type.mutable_shape()->add_dim()->set_dim_param("batch");
    type.mutable_shape()->add_dim();
  };
  for (const char* name : {"x", "past"}) declare(graph.add_input(), name);
  for (const char* name : {"y", "present"}) declare(graph.add_output(), name);
  const auto add = [&](const char* type, std::initializer_list<const char*> inputs,
                       const char* output) {
    onnx::NodeProto* node = graph.add_node();
    node->set_op_type(type);
    for (const char* input : inputs) node->add_input(input);
    node->add_output(output);
    return node;
  };
  onnx::AttributeProto& axis = *add("Concat", {"past", "x"}, "present")->add_attribute();
  axis.set_name("axis");
  axis.set_type(onnx::AttributeProto::INT);
  axis.set_i(1);
  add(op, {"present"}, "y");
  return model.SerializeAsString();
}

class CModels : public testing::Test {
 protected:
  void SetUp() override {
    const std::string bytes = ListModel();
    ASSERT_EQ(aliquot_model_load_bytes(bytes.data(), bytes.size(), nullptr, &model_), ALIQUOT_OK);
  }
  void TearDown() override { aliquot_model_destroy(model_); }

  // Destroys the result.
  static std::vector<float> FirstOutput(aliquot_result* result) {
    const aliquot_tensor* output = aliquot_result_outputs(result, nullptr);
    const auto* data = static_cast<const float*>(output->data);
    std::vector<float> values(aliquot_tensor_bytes(output) / sizeof(float));
    std::copy_n(data, values.size(), values.begin());
    aliquot_result_destroy(result);
    return values;
  }

  static constexpr int64_t kShape[] = {2, 1};
  static constexpr float kValues[] = {1, 2};
  const aliquot_tensor feeds_[2] = {{"x", ALIQUOT_FLOAT32, 2, kShape, kValues},
                                    {"past", ALIQUOT_FLOAT32, 2, kShape, kValues}};
  aliquot_model* model_ = nullptr;
  aliquot_result* result_ = nullptr;
};

TEST_F(CModels, AreDescribedAndRun) {
  size_t count = 0;
  const aliquot_port* inputs = aliquot_model_inputs(model_, &count);
  ASSERT_EQ(count, 2);
  EXPECT_STREQ(inputs[1].name, "past");
  EXPECT_EQ(inputs[1].shape[0], -1);
  EXPECT_STREQ(inputs[1].size_names[0], "batch");
  EXPECT_EQ(aliquot_model_outputs(model_, &count)[0].type, ALIQUOT_FLOAT32);
  EXPECT_STREQ(aliquot_model_metadata(model_, &count)[1], "alto");
  EXPECT_EQ(count, 1);

  ASSERT_EQ(aliquot_model_run(model_, feeds_, 2, nullptr, &result_), ALIQUOT_OK);
  double copied = 0;
  EXPECT_EQ(aliquot_result_figure(result_, "copied_bytes", &copied), ALIQUOT_OK);
  EXPECT_EQ(copied, 16);
  EXPECT_EQ(aliquot_result_figure(result_, "colour", &copied), ALIQUOT_INVALID_ARGUMENT);
  aliquot_model_destroy(std::exchange(model_, nullptr));
  EXPECT_THAT(FirstOutput(result_), ElementsAre(-1, -1, -2, -2));
}

TEST_F(CModels, CarryAStateThatOutlivesTheirHandle) {
  aliquot_state *state = nullptr, *clone = nullptr;
  ASSERT_EQ(aliquot_state_create(model_, nullptr, 0, &state), ALIQUOT_OK);
  aliquot_model_destroy(std::exchange(model_, nullptr));
  ASSERT_EQ(aliquot_state_run(state, feeds_, 1, nullptr, &result_), ALIQUOT_OK);
  EXPECT_THAT(FirstOutput(result_), ElementsAre(-1, -2));
  ASSERT_EQ(aliquot_state_clone(state, &clone), ALIQUOT_OK);
  const int64_t swapped[] = {1, 0};
  ASSERT_EQ(aliquot_state_reorder(state, swapped, 2), ALIQUOT_OK);
  ASSERT_EQ(aliquot_state_run(state, feeds_, 1, nullptr, &result_), ALIQUOT_OK);
  EXPECT_THAT(FirstOutput(result_), ElementsAre(-2, -1, -1, -2));
  EXPECT_EQ(aliquot_state_length(state), 2);
  EXPECT_EQ(aliquot_state_truncate(state, 3), ALIQUOT_INVALID_ARGUMENT);
  ASSERT_EQ(aliquot_state_get(clone, "past", &result_), ALIQUOT_OK);
  EXPECT_THAT(FirstOutput(result_), ElementsAre(1, 2));
  EXPECT_EQ(aliquot_state_reset(clone), ALIQUOT_OK);
  EXPECT_EQ(aliquot_state_length(clone), 0);
  EXPECT_EQ(aliquot_state_set(clone, &feeds_[1]), ALIQUOT_OK);
  EXPECT_EQ(aliquot_state_length(clone), 1);
  aliquot_state_destroy(state);
  aliquot_state_destroy(clone);
}

TEST_F(CModels, SayWhyTheyFail) {
  aliquot_stop* stop = aliquot_stop_create();
  std::thread(aliquot_stop_request, stop).join();
  EXPECT_EQ(aliquot_model_run(model_, feeds_, 2, stop, &result_), ALIQUOT_CANCELLED);
  aliquot_stop_destroy(stop);
  EXPECT_EQ(aliquot_model_run(model_, feeds_, 1, nullptr, &result_), ALIQUOT_INVALID_ARGUMENT);
  EXPECT_THAT(aliquot_last_error(), HasSubstr("'past' was not given"));
  const aliquot_tensor empty = {"x", ALIQUOT_FLOAT32, 2, kShape, nullptr};
  EXPECT_EQ(aliquot_model_run(model_, &empty, 1, nullptr, &result_), ALIQUOT_INVALID_ARGUMENT);
  EXPECT_EQ(aliquot_model_run(nullptr, feeds_, 2, nullptr, &result_), ALIQUOT_INVALID_ARGUMENT);
  const std::string odd = ListModel("Levitate");
  aliquot_model* other = nullptr;
  EXPECT_EQ(aliquot_model_load_bytes(odd.data(), odd.size(), nullptr, &other), ALIQUOT_UNSUPPORTED);
  EXPECT_THAT(aliquot_last_error(), HasSubstr("Levitate"));
}

}  // namespace
