#pragma once
namespace aliquot::internal {
struct Context {
  int threads;
};
}  // namespace aliquot::internal
