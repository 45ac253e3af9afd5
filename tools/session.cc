// Loading and running a model as the command's flags ask.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <random>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "aliquot/allocator/status.h"
#include "aliquot/allocator/trace/recorder.h"
#include "aliquot/ops/collective/job.h"
#include "aliquot/runtime/onnx/import.h"
#include "aliquot/runtime/tensorflow/import.h"
#include "runtime/formats/npy.h"
#include "tools/model_options.h"
#include "tools/random_tensor.h"

#ifdef ALIQUOT_JEMALLOC
#include "aliquot/allocator/jemalloc/jemalloc_allocator.h"
#endif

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

absl::Status Fetch(Graph& graph, const std::vector<std::string>& names) {
  if (!names.empty()) graph.outputs.clear();
  for (const std::string& name : names) {
    const auto found = std::ranges::find(graph.values, name, &Value::name);
    if (found == graph.values.end())
      return Invalid("--fetch: the model has no tensor '", name, "'");
    graph.outputs.push_back(static_cast<ValueId>(found - graph.values.begin()));
  }
  return absl::OkStatus();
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
    if (input == inputs.end()) {
      const auto name_of = [](std::string* out, const Model::Input& each) { *out += each.name; };
      return Invalid("--input: the model has no input '", name, "'; it has ",
                     inputs.empty() ? "none" : absl::StrJoin(inputs, ", ", name_of));
    }
    const std::string path = ForRank(pattern, session.rank);
    Tensor& feed = session.feeds[name];
    ALIQUOT_ASSIGN_OR_RETURN(feed, absl::EndsWithIgnoreCase(path, ".pb") ? ReadOnnxTensor(path)
                                                                         : internal::ReadNpy(path));
    for (size_t axis = 0; axis < std::min(input->dim_names.size(), feed.shape().size()); ++axis) {
      const std::string& dim = input->dim_names[axis];
      if (!dim.empty() &&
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
  std::mt19937_64 random(session.flags.seed + session.rank);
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
#ifdef ALIQUOT_JEMALLOC
  ALIQUOT_ASSIGN_OR_RETURN(const std::unique_ptr<Allocator> jemalloc, MakeJemallocAllocator());
  options.allocator = jemalloc.get();
#endif
  if (job.has_window()) options.allocator = &job.allocator();
  const Clock::time_point start = Clock::now();
  ALIQUOT_ASSIGN_OR_RETURN(Graph graph, LoadGraph(flags));
  absl::StatusOr<Model> model = Model::Create(std::move(graph), std::move(options));
  ALIQUOT_RETURN_IF_ERROR(Annotate(model.status(), flags.path));
  Session session{flags, job.rank(), job.size(), *std::move(model)};
  session.load_ms = MillisecondsSince(start);
  ALIQUOT_RETURN_IF_ERROR(MakeFeeds(session));
  return use(session);
}

}  // namespace

bool IsGraphDef(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".pb") || absl::EndsWithIgnoreCase(path, ".pbtxt");
}

absl::StatusOr<Graph> LoadGraph(const ModelFlags& flags) {
  if (IsGraphDef(flags.path)) {
    ALIQUOT_ASSIGN_OR_RETURN(const Pairs files, ParsePairs(flags.inputs, "--input"));
    GraphDefOptions options{.fetches = flags.fetches};
    for (const auto& [name, file] : files) options.feeds.push_back(name);
    return ImportGraphDef(flags.path, options);
  }
  ALIQUOT_ASSIGN_OR_RETURN(Graph graph, ImportOnnx(flags.path));
  ALIQUOT_RETURN_IF_ERROR(Fetch(graph, flags.fetches));
  return graph;
}

absl::StatusOr<StepStats> Session::RunSteps(EventSink* watcher) {
  std::unique_ptr<TraceRecorder> recorder;
  if (!flags.trace.empty()) {
    std::string path = ForRank(flags.trace, rank);
    if (ranks > 1 && path == flags.trace) path += Text(".", rank);
    ALIQUOT_ASSIGN_OR_RETURN(recorder, TraceRecorder::Open(path));
  }
  Both both(recorder.get(), watcher);
  RunOptions run{.events = recorder.get()};
  StepStats stats;
  for (int step = 1; step <= flags.repeat; ++step) {
    if (step == flags.repeat && watcher != nullptr) run.events = &both;
    outputs.clear();
    const Clock::time_point start = Clock::now();
    absl::StatusOr<StepResult> result = model.Run(feeds, run);
    step_ms.push_back(MillisecondsSince(start));
    ALIQUOT_RETURN_IF_ERROR(Annotate(result.status(), flags.path));
    outputs = std::move(result->outputs);
    stats = result->stats;
  }
  // The outputs are written even if the trace could not be.
  absl::Status status = recorder ? recorder->Close() : absl::OkStatus();
  if (!flags.output_dir.empty()) {
    // Ranks would write over one another in one folder.
    const std::string folder = ForRank(flags.output_dir, rank);
    if (rank == 0 || folder != flags.output_dir) status.Update(WriteOutputs(outputs, folder));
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
