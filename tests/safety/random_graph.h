// Seeded graphs that tempt a runtime into unsafe sharing.
#pragma once

#include <cstdint>
#include <random>
#include <string>

#include "aliquot/runtime/model.h"

namespace aliquot {

// Floats are distinct and lie in [low, high); integers are 1 to 3.
Tensor RandomTensor(std::mt19937_64& random, Shape shape, DType dtype = DType::kFloat32,
                    double low = -1, double high = 1);

struct RandomCase {
  Graph graph;
  Feeds feeds;
  ModelOptions options;
};

// Rich in Concat, Split, Slice, views and fan-out, with empty tensors, constants, and shapes that
// depend on a feed. One seed in eight gives batches of images, with convolutions and pooling. Every
// op is continuous, so results that round differently stay close.
RandomCase MakeRandomCase(uint64_t seed);

// A line for each node.
std::string Listing(const Graph& graph);

}  // namespace aliquot
