// Some exporters list every weight as an input with a default. Those are packed like any weights,
// and the model is loaded a second time if one is fed after all.
#pragma once

#include <algorithm>
#include <functional>
#include <mutex>
#include <set>

#include "aliquot/allocator/status.h"
#include "aliquot/runtime/model.h"

namespace aliquot::internal {

// Thread-safe.
class FedDefaults {
 public:
  // Loads the model with these of them as inputs.
  using Load = std::function<absl::StatusOr<Model>(const std::set<std::string>&, std::stop_token)>;

  FedDefaults(const std::vector<DeclaredOutput>& defaults, Load load) : load_(std::move(load)) {
    for (const DeclaredOutput& each : defaults) names_.insert(each.name);
  }

  // Null if the feeds have none of them.
  absl::StatusOr<std::shared_ptr<const Model>> ModelFor(const Feeds& feeds,
                                                        const std::stop_token& stop) {
    std::set<std::string> fed;
    for (const auto& [name, feed] : feeds) {
      if (names_.contains(name)) fed.insert(name);
    }
    if (fed.empty()) return nullptr;
    const std::lock_guard lock(mutex_);
    if (std::ranges::includes(fed_, fed)) return model_;
    fed.merge(std::exchange(fed_, {}));
    model_.reset();
    ALIQUOT_ASSIGN_OR_RETURN(Model model, load_(fed, stop));
    fed_ = std::move(fed);
    return model_ = std::make_shared<const Model>(std::move(model));
  }

 private:
  std::set<std::string> names_;
  const Load load_;
  std::mutex mutex_;           // Of the rest.
  std::set<std::string> fed_;  // So far.
  std::shared_ptr<const Model> model_;
};

}  // namespace aliquot::internal
