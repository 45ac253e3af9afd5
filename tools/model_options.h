// The options that `run`, `explain` and `check` share, and the loading that they ask for.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "aliquot/runtime/state.h"
#include "tools/command.h"

namespace aliquot::tools {

struct ModelFlags {
  std::string path;
  std::vector<std::string> inputs;  // NAME=FILE.
  std::vector<std::string> dims;    // NAME=N.
  std::vector<std::string> fetches;
  std::string output_dir;
  std::string trace;
  int repeat = 1;
  bool json = false;
  bool state = false;
  bool shared_window = true;
  ModelOptions options;
};

// `flags` must outlive the parsing.
void AddModelFlags(CLI::App& command, ModelFlags& flags);

// The imported graph, with the fetches as its outputs.
absl::StatusOr<Graph> LoadGraph(const ModelFlags& flags, int rank);

// A loaded model with its feeds, in this rank of the job.
struct Session {
  // Runs the steps that the flags ask for, and writes the trace and the last outputs. `watcher`, if
  // not null, gets the events of the last step.
  absl::StatusOr<StepStats> RunSteps(EventSink* watcher = nullptr);

  // The error of a step, with the file, and with a hint if the inputs may be to blame.
  absl::Status Explain(const absl::Status& status) const;

  const std::vector<std::string>& output_names() const {
    return state ? state->output_names() : model.output_names();
  }

  const ModelFlags& flags;
  int rank;  // Only rank 0 prints.
  int ranks;
  Model model;
  std::optional<State> state;
  Feeds feeds;
  std::vector<std::string> random_inputs;
  double load_ms = 0;
  std::vector<double> step_ms;
  std::vector<double> plan_ms;
  std::vector<Tensor> outputs;
  bool owns_output_dir = true;  // Of the ranks that name one folder, the first writes to it.
};

// Joins the MPI job if there is one, loads, and calls `use`. An error on any rank ends all.
absl::StatusOr<Answer> WithSession(const ModelFlags& flags,
                                   absl::FunctionRef<absl::StatusOr<Answer>(Session&)> use);

}  // namespace aliquot::tools
