// Loading and running a model as the command's flags ask.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <random>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "aliquot/allocator/status.h"
#include "aliquot/allocator/trace/recorder.h"
#include "aliquot/ops/collective/job.h"
#include "aliquot/runtime/onnx/import.h"
#include "ops/rewrite/fingerprint.h"
#include "runtime/formats/npy.h"
#include "runtime/graph/dim_names.h"
#include "runtime/model/load.h"
#include "tools/backing_allocator.h"
#include "tools/model_options.h"
#include "tools/random_tensor.h"
#include "tools/state_steps.h"

namespace aliquot::tools {
namespace {

using Clock = std::chrono::steady_clock;
using Pairs = std::map<std::string, std::string>;

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

std::string ForRank(const std::string& path, int rank) {
  return absl::StrReplaceAll(path, {{"{rank}", std::to_string(rank)}});
}

absl::StatusOr<Pairs> ParsePairs(const std::vector<std::string>& words, const char* flag) {
  Pairs pairs;
  for (const std::string& word : words) {
    const size_t sign = word.find('=');
    if (sign == std::string::npos) return Invalid(flag, " ", word, ": expected NAME=VALUE");
    if (!pairs.emplace(word.substr(0, sign), word.substr(sign + 1)).second) {
      return Invalid(flag, " names '", word.substr(0, sign), "' twice");
    }
  }
  return pairs;
}

absl::StatusOr<Tensor> ReadFeed(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".pb") ? ReadOnnxTensor(path) : internal::ReadNpy(path);
}

// Empty if no trace is asked for.
std::string TracePath(const ModelFlags& flags, int rank, int ranks) {
  std::string path = ForRank(flags.trace, rank);
  if (ranks > 1 && path == flags.trace && !path.empty()) path += Text(".", rank);
  return path;
}

// Opening a trace empties its file, so that must be none that the command reads.
absl::Status CheckTraceIsApart(const std::string& trace, const std::vector<std::string>& sources) {
  for (const std::string& source : sources) {
    std::error_code absent;
    if (std::filesystem::equivalent(trace, source, absent)) {
      return Invalid("--trace ", trace, " would overwrite ", source, ", which the run reads");
    }
  }
  return absl::OkStatus();
}

// Whether no earlier rank has the same folder for its outputs. Every rank must call it.
absl::StatusOr<bool> OwnsOutputDir(const ModelFlags& flags, Job& job) {
  if (job.size() == 1) return true;
  const std::string folder = ForRank(flags.output_dir, job.rank());
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(folder + "/.", error);
  const std::string real = (std::filesystem::weakly_canonical(whole, error) / "").string();
  internal::Fingerprint fingerprint;
  if (!folder.empty()) fingerprint.Add(Ints(real.begin(), real.end()));
  Ints own(job.size());
  own[job.rank()] = static_cast<int64_t>(fingerprint.value());
  ALIQUOT_ASSIGN_OR_RETURN(Tensor all, Tensor::FromValues({job.size()}, own));
  const absl::Status status = job.AllReduce(all);
  if (absl::IsUnimplemented(status)) {  // Without MPI, the ranks cannot compare.
    const bool owns = job.rank() == 0 || folder != flags.output_dir || folder.empty();
    if (!owns) std::cerr << "aliquot: rank " << job.rank() << " needs {rank} in --output-dir\n";
    return owns;
  }
  ALIQUOT_RETURN_IF_ERROR(status);
  return std::ranges::count(all.values<int64_t>().first(job.rank()), own[job.rank()]) == 0;
}

// `files` has the path of each feed.
internal::ImportOptions ImportOptionsFor(const ModelFlags& flags, const Pairs& files, int rank) {
  internal::ImportOptions options{.fetches = flags.fetches, .invents_other_feeds = true};
  for (const auto& [name, file] : files) options.feeds.push_back(name);
  options.type_of_feed = [files, rank](const std::string& name) -> absl::StatusOr<DType> {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor feed, ReadFeed(ForRank(files.at(name), rank)));
    return feed.dtype();
  };
  return options;
}

using Sizes = std::map<std::string, int64_t>;

absl::StatusOr<Sizes> ReadDims(const Session& session) {
  ALIQUOT_ASSIGN_OR_RETURN(const Pairs dims, ParsePairs(session.flags.dims, "--dim"));
  Sizes known;
  for (const Model::Input& input : session.model.inputs()) {
    for (const std::string& name : input.dim_names) {
      if (!name.empty()) known[name] = 1;
    }
  }
  Sizes sizes;
  for (const auto& [name, text] : dims) {
    if (!known.contains(name)) {
      const auto key = [](std::string* out, const auto& entry) { *out += entry.first; };
      return Invalid("--dim: the model has no dimension '", name, "'; it has ",
                     known.empty() ? "no named ones" : absl::StrJoin(known, ", ", key));
    }
    if (!absl::SimpleAtoi(text, &sizes[name]) || sizes[name] < 0) {
      return Invalid("--dim ", name, "=", text, ": expected a size");
    }
  }
  return sizes;
}

// Reads the files, and notes the sizes that they give to named dimensions.
absl::Status ReadFeeds(Session& session, Sizes& sizes) {
  ALIQUOT_ASSIGN_OR_RETURN(const Pairs files, ParsePairs(session.flags.inputs, "--input"));
  const std::vector<Model::Input>& inputs = session.model.inputs();
  for (const auto& [name, pattern] : files) {
    const auto input = std::ranges::find(inputs, name, &Model::Input::name);
    if (input == inputs.end()) return Invalid("--input: the model has no input '", name, "'");
    const std::string path = ForRank(pattern, session.rank);
    Tensor& feed = session.feeds[name];
    ALIQUOT_ASSIGN_OR_RETURN(feed, ReadFeed(path));
    for (size_t axis = 0; axis < std::min(input->dim_names.size(), feed.shape().size()); ++axis) {
      const std::string& dim = input->dim_names[axis];
      if (internal::NamesOneSize(dim, inputs) &&
          sizes.emplace(dim, feed.shape()[axis]).first->second != feed.shape()[axis]) {
        return Invalid(path, " has the shape ", feed.shape(), ", but '", dim, "' is ", sizes[dim]);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status MakeFeeds(Session& session) {
  ALIQUOT_ASSIGN_OR_RETURN(Sizes sizes, ReadDims(session));
  ALIQUOT_RETURN_IF_ERROR(ReadFeeds(session, sizes));
  std::mt19937_64 random(session.flags.options.seed.value_or(0) + session.rank);
  for (const Model::Input& input : session.model.inputs()) {
    if (!input.required || session.feeds.contains(input.name)) continue;
    if (!input.shape)
      return Invalid("the input '", input.name, "' has no shape: give it with --input");
    Shape shape = *input.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const auto named =
          axis < input.dim_names.size() ? sizes.find(input.dim_names[axis]) : sizes.end();
      if (shape[axis] == kAnyDim) shape[axis] = named != sizes.end() ? named->second : 1;
    }
    absl::StatusOr<Tensor> feed = RandomTensor(input.dtype, std::move(shape), random);
    ALIQUOT_RETURN_IF_ERROR(Annotate(feed.status(), "the input '", input.name, "'"));
    session.feeds[input.name] = *std::move(feed);
    session.random_inputs.push_back(input.name);
  }
  return absl::OkStatus();
}

absl::Status WriteOutputs(const std::vector<Tensor>& outputs, const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Invalid("cannot make the folder ", folder, ": ", error.message());
  for (size_t i = 0; i < outputs.size(); ++i) {
    ALIQUOT_RETURN_IF_ERROR(internal::WriteNpy(Text(folder, "/output_", i, ".npy"), outputs[i]));
  }
  return absl::OkStatus();
}

struct Both final : EventSink {
  Both(EventSink* first, EventSink* second) : first(first), second(second) {}
  void Record(const Event& event) override {
    if (first != nullptr) first->Record(event);
    second->Record(event);
  }
  EventSink* first;
  EventSink* second;
};

absl::StatusOr<Answer> LoadAndUse(const ModelFlags& flags, Job& job,
                                  absl::FunctionRef<absl::StatusOr<Answer>(Session&)> use) {
  ModelOptions options = flags.options;
  ALIQUOT_ASSIGN_OR_RETURN(const std::unique_ptr<Allocator> backing, MakeBackingAllocator());
  if (backing) options.allocator = backing.get();
  if (job.has_window()) options.allocator = &job.allocator();
  ALIQUOT_ASSIGN_OR_RETURN(const bool owns_output_dir, OwnsOutputDir(flags, job));
  const Clock::time_point start = Clock::now();
  ALIQUOT_ASSIGN_OR_RETURN(const Pairs files, ParsePairs(flags.inputs, "--input"));
  std::vector<std::string> sources;
  internal::ImportOptions import = ImportOptionsFor(flags, files, job.rank());
  import.external_files = &sources;
  ALIQUOT_ASSIGN_OR_RETURN(Model model,
                           internal::LoadModel(flags.path, import, std::move(options)));
  for (const std::string& warning : model.warnings()) {
    std::cerr << "aliquot: warning: " << Printable(warning) << '\n';
  }
  sources.push_back(flags.path);
  for (const auto& [name, file] : files) sources.push_back(ForRank(file, job.rank()));
  ALIQUOT_RETURN_IF_ERROR(CheckTraceIsApart(TracePath(flags, job.rank(), job.size()), sources));
  Session session{flags, job.rank(), job.size(), std::move(model)};
  session.owns_output_dir = owns_output_dir;
  session.load_ms = MillisecondsSince(start);
  ALIQUOT_RETURN_IF_ERROR(MakeFeeds(session));
  if (flags.state) ALIQUOT_RETURN_IF_ERROR(Annotate(StartState(session), flags.path));
  return use(session);
}

}  // namespace

absl::StatusOr<Graph> LoadGraph(const ModelFlags& flags, int rank) {
  ALIQUOT_ASSIGN_OR_RETURN(const Pairs files, ParsePairs(flags.inputs, "--input"));
  return internal::ImportModel(flags.path, ImportOptionsFor(flags, files, rank));
}

absl::Status Session::Explain(const absl::Status& status) const {
  if (!absl::IsInvalidArgument(status) || random_inputs.empty())
    return Annotate(status, flags.path);
  return Invalid(flags.path, ": ", status.message(),
                 ". Some inputs were made up, and may not fit one another: see --input, --dim and "
                 "--state");
}

absl::StatusOr<StepStats> Session::RunSteps(EventSink* watcher) {
  std::unique_ptr<TraceRecorder> recorder;
  if (!flags.trace.empty()) {
    ALIQUOT_ASSIGN_OR_RETURN(recorder, TraceRecorder::Open(TracePath(flags, rank, ranks)));
  }
  Both both(recorder.get(), watcher);
  RunOptions run{.events = recorder.get()};
  StepStats stats;
  for (int step = 1; step <= flags.repeat; ++step) {
    if (step == flags.repeat && watcher != nullptr) run.events = &both;
    outputs.clear();
    if (state) ALIQUOT_RETURN_IF_ERROR(AdvanceFeeds(*state, *this));
    const Clock::time_point start = Clock::now();
    absl::StatusOr<StepResult> result = state ? state->Run(feeds, run) : model.Run(feeds, run);
    step_ms.push_back(MillisecondsSince(start));
    ALIQUOT_RETURN_IF_ERROR(Explain(result.status()));
    outputs = std::move(result->outputs);
    stats = result->stats;
    plan_ms.push_back(stats.plan_ms);
  }
  // The outputs are written even if the trace could not be.
  absl::Status status = recorder ? recorder->Close() : absl::OkStatus();
  if (!flags.output_dir.empty() && owns_output_dir) {
    status.Update(WriteOutputs(outputs, ForRank(flags.output_dir, rank)));
  }
  if (!status.ok()) return Invalid(status.message());
  return stats;
}

absl::StatusOr<Answer> WithSession(const ModelFlags& flags,
                                   absl::FunctionRef<absl::StatusOr<Answer>(Session&)> use) {
  JobOptions options;
  if (!flags.shared_window) options.window_bytes = 0;
  ALIQUOT_ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, Job::Start(options));
  absl::StatusOr<Answer> answer = LoadAndUse(flags, *job, use);
  ALIQUOT_RETURN_IF_ERROR(job->Finish(answer.status()));
  return answer;
}

}  // namespace aliquot::tools
