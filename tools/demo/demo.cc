// `aliquot demo`: three networks, each run plainly and then with sharing. Every run has a process
// of its own, whose peak is what the system counts.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ctime>
#include <iostream>
#include <limits>

#include <absl/strings/str_format.h>

#include "aliquot/allocator/status.h"
#include "aliquot/runtime/state.h"
#include "tools/command.h"
#include "tools/demo/networks.h"

namespace aliquot::tools::demo {
namespace {

// The last step of a run, and the least CPU time that one took.
struct Steps {
  absl::Status Time(absl::FunctionRef<absl::StatusOr<StepResult>()> step) {
    last = {};
    const std::clock_t start = std::clock();
    ALIQUOT_ASSIGN_OR_RETURN(last, step());
    fastest_ms =
        std::min(fastest_ms, 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    return absl::OkStatus();
  }

  StepResult last;
  double fastest_ms = INFINITY;
};

// Each tensor is whole, has bytes of its own, and is freed after its last reader. Under a limit
// that is already met, nothing is cut.
ModelOptions Plainly() {
  return {.memory_limit = std::numeric_limits<int64_t>::max(),
          .alias = false,
          .forward = false,
          .plan = false};
}

absl::StatusOr<Steps> Decode(bool shares) {
  constexpr int kPromptSteps = 16, kTokensInPromptStep = 128, kTokens = 16;
  ALIQUOT_ASSIGN_OR_RETURN(const Model model,
                           Model::Create(Decoder(), shares ? ModelOptions() : Plainly()));
  ALIQUOT_ASSIGN_OR_RETURN(State state, State::Create(model));
  const auto cache = std::span(model.inputs()).subspan(1);
  Feeds feeds;
  for (size_t i = 0; !shares && i < cache.size(); ++i) {
    ALIQUOT_ASSIGN_OR_RETURN(feeds[cache[i].name], state.Get(cache[i].name));
  }
  Steps steps;
  for (int step = 0; step < kPromptSteps + kTokens; ++step) {
    if (step == kPromptSteps) steps = {};
    const int64_t count = step < kPromptSteps ? kTokensInPromptStep : 1;
    feeds["tokens"] = SeededFloats({1, count, kDecoderWidth}, step);
    ALIQUOT_RETURN_IF_ERROR(
        steps.Time([&] { return shares ? state.Run(feeds) : model.Run(feeds); }));
    for (size_t i = 0; !shares && i < cache.size(); ++i) {
      feeds[cache[i].name] = steps.last.outputs[i + 1];
    }
  }
  return steps;
}

absl::StatusOr<Steps> RunOnImage(Graph (*network)(const Shape&), const Shape& image, bool shares) {
  ALIQUOT_ASSIGN_OR_RETURN(const Model model,
                           Model::Create(network(image), shares ? ModelOptions() : Plainly()));
  const Feeds feeds = {{"image", SeededFloats(image, 0)}};
  Steps steps;
  for (int step = 0; step < 2; ++step) {
    ALIQUOT_RETURN_IF_ERROR(steps.Time([&] { return model.Run(feeds); }));
  }
  return steps;
}

struct Scene {
  const char* title;
  const char* plainly;
  const char* sharing;
  absl::StatusOr<Steps> (*run)(bool shares);
};

constexpr Scene kScenes[] = {
    {"A growing cache: a transformer's next token, after 2,048",
     "the cache is fed in and copied out", "it grows in place", Decode},
    {"A large image: a denoiser at 720 x 1280", "each layer is whole",
     "the layers run by bands of rows",
     [](bool shares) { return RunOnImage(Denoiser, {1, 3, 720, 1280}, shares); }},
    {"A batch: DenseNet-121 on 8 images", "each Concat copies",
     "one image at a time, joined in place",
     [](bool shares) { return RunOnImage(DenseNet121, {8, 3, 224, 224}, shares); }},
};

// What a process leaves for its parent. Only the pages that are written take memory.
struct Outcome {
  std::span<const float> output() const { return {values, count}; }

  StepStats stats;
  double step_ms;
  size_t count;
  float values[size_t{4} << 20];
  char error[1024];
};

// Gives the exit status.
int Perform(const Scene& scene, bool shares, Outcome& outcome) noexcept {
  absl::StatusOr<Steps> steps = absl::ResourceExhaustedError("out of memory");
  try {
    steps = scene.run(shares);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): `steps` says so.
  }
  if (!steps.ok()) {
    steps.status().message().copy(outcome.error, sizeof outcome.error - 1);
    return static_cast<int>(steps.status().code());
  }
  const std::span<const float> output = steps->last.outputs[0].values<float>();
  outcome.stats = steps->last.stats;
  outcome.step_ms = steps->fastest_ms;
  outcome.count = std::min(output.size(), std::size(outcome.values));
  std::copy_n(output.begin(), outcome.count, outcome.values);
  return 0;
}

// Prints a row of the table.
absl::StatusOr<std::shared_ptr<const Outcome>> PerformInChild(const Scene& scene, bool shares) {
  void* const pages =
      mmap(nullptr, sizeof(Outcome), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  std::shared_ptr<Outcome> outcome(static_cast<Outcome*>(pages),
                                   [](Outcome* start) { munmap(start, sizeof(Outcome)); });
  std::cout.flush();
  const pid_t child = fork();
  if (child == 0) _exit(Perform(scene, shares, *outcome));
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) {
    return absl::UnavailableError(Text("cannot run a process: ", std::strerror(errno)));
  }
  if (WIFSIGNALED(status))
    return absl::AbortedError(Text("a run ended: ", strsignal(WTERMSIG(status))));
  if (WEXITSTATUS(status) != 0) {
    return absl::Status(static_cast<absl::StatusCode>(WEXITSTATUS(status)), outcome->error);
  }
  const auto mebibytes = [](size_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  const StepStats& stats = outcome->stats;
  std::cout << absl::StrFormat(
      "  %-9s%-38s%6.0f MiB%7.1f MiB%7.1f ms\n",
      shares ? "sharing:" : "plain:", shares ? scene.sharing : scene.plainly,
      mebibytes(stats.resident_bytes), mebibytes(stats.copied_bytes + stats.output_copied_bytes),
      outcome->step_ms);
  return outcome;
}

// Prints the verdict. A cut may round differently.
bool Agree(std::span<const float> plain, std::span<const float> shared) {
  constexpr float kRounding = 1e-4f;
  float largest = 0;
  for (const float value : plain) largest = std::max(largest, std::abs(value));
  const bool close = std::ranges::equal(
      plain, shared, [&](float a, float b) { return std::abs(a - b) < kRounding * largest; });
  const bool same = close && std::ranges::equal(as_bytes(plain), as_bytes(shared));
  std::cout << "  The outputs "
            << (same    ? "are the same, bit for bit"
                : close ? "differ only by rounding"
                        : "DIFFER")
            << ".\n";
  return close;
}

absl::StatusOr<Answer> Demo() {
  std::cout
      << "Three networks with seeded weights, on one thread. Each row is a process of its own:\n"
         "the most that it had resident, and what one step copied and took.\n\n"
      << absl::StrFormat("%59s%11s%10s", "process", "copied", "step");
  bool agree = true;
  for (const Scene& scene : kScenes) {
    std::cout << '\n' << scene.title << '\n';
    ALIQUOT_ASSIGN_OR_RETURN(const auto plain, PerformInChild(scene, /*shares=*/false));
    ALIQUOT_ASSIGN_OR_RETURN(const auto shared, PerformInChild(scene, /*shares=*/true));
    agree &= Agree(plain->output(), shared->output());
  }
  std::cout << "\nTo run a model of your own: scripts/run run model.onnx\n";
  return agree ? Answer::kYes : Answer::kNo;
}

const bool kDemoRegistered =
    RegisterCommand({"demo", "Show what sharing saves on three bundled networks", 100,
                     [](CLI::App&) { return Action(Demo); }});

}  // namespace
}  // namespace aliquot::tools::demo
