// Prints for people the JSON that summary.cc builds.
#pragma once

#include <ostream>

#include <nlohmann/json_fwd.hpp>

namespace aliquot::tools::trace {

using Json = nlohmann::ordered_json;

void PrintSummary(std::ostream& out, const Json& json);
void PrintDiff(std::ostream& out, const Json& json);

}  // namespace aliquot::tools::trace
