#include "tools/model_options.h"

#include <map>

#include <CLI/CLI.hpp>

namespace aliquot::tools {

void AddModelFlags(CLI::App& command, ModelFlags& flags) {
  ModelOptions& options = flags.options;
  const auto add_list = [&](const char* name, std::vector<std::string>& list, const char* form,
                            const char* help) {
    command.add_option(name, list, help)->type_name(form)->allow_extra_args(false);
  };
  const auto positive = CLI::Range(1, std::numeric_limits<int>::max()).description("");
  command.add_option("model", flags.path, "An ONNX model (.onnx) or a GraphDef (.pb, .pbtxt)")
      ->required()
      ->type_name("FILE");
  add_list("--input", flags.inputs, "NAME=FILE",
           "Feed a .npy file or an ONNX TensorProto (.pb); other inputs are seeded random");
  add_list("--dim", flags.dims, "NAME=N",
           "The size of a named dimension of random inputs; default 1");
  add_list("--fetch", flags.fetches, "NAME", "Compute this tensor instead of the graph's outputs");
  command.add_option("--output-dir", flags.output_dir, "Write output_0.npy, ... of the last step")
      ->type_name("DIR");
  command.add_option("--seed", options.seed, "For random inputs, and to make Random ops repeat")
      ->type_name("N");
  command.add_option("--threads", options.threads, "Threads for each step; default 1")
      ->type_name("N")
      ->check(positive);
  command.add_option("--repeat", flags.repeat, "Steps to run; default 1")
      ->type_name("N")
      ->check(positive);
  command
      .add_option_function<std::string>(
          "--prefer",
          [&](const std::string& goal) {
            options.prefer = goal == "memory" ? Prefer::kMemory : Prefer::kSpeed;
          },
          "Take the cuts that cost next to nothing (speed, the default), or all that lower the "
          "peak")
      ->check(CLI::IsMember({"speed", "memory"}).description(""))
      ->type_name("speed|memory");
  const auto add_size = [&](const char* name, auto& target, const char* help) {
    command
        .add_option_function<std::string>(
            name,
            [name, &target](const std::string& text) {
              const absl::StatusOr<size_t> bytes = ParseBytes(text);
              if (!bytes.ok())
                throw CLI::ValidationError(name, std::string(bytes.status().message()));
              target = *bytes;
            },
            help)
        ->type_name("SIZE");
  };
  add_size("--memory-limit", options.memory_limit,
           "Cut until a step's tensors fit, as in 5.5MiB; weights, inputs and outputs aside");
  add_size("--total-memory-limit", options.total_memory_limit,
           "The same for a step's tensors with the weights, the state and the plans");
  command.add_option("--cache-dir", options.cache_dir, "Keep packed weights here, and map them")
      ->type_name("DIR");
  add_size("--weight-window", options.weight_window,
           "Keep at most this much of the mapped weights resident");
  add_size("--bucket-bytes", options.bucket_bytes, "The most that one merged all-reduce holds");
  add_list("--coalesce", options.coalesce_ops, "OP",
           "Also merge parallel nodes of this coefficient-wise op");
  const auto add_switch = [&](const char* name, bool& on, const char* help) {
    command.add_flag_callback(name, [&on] { on = false; }, help);
  };
  add_switch("--no-alias", options.alias, "Copy in Concat, Split, Slice and Reshape");
  add_switch("--no-forward", options.forward, "Never write an output over an input");
  add_switch("--no-plan", options.plan, "Allocate each tensor on its own, with no arena");
  add_switch("--no-shared-window", flags.shared_window, "Reduce through MPI even within one host");
  command.add_flag("--state", flags.state, "Carry a cache, or other state, from step to step");
  command.add_option("--trace", flags.trace, "Record every event, for `aliquot trace`")
      ->type_name("FILE");
  command.add_flag("--json", flags.json, "Print one JSON object");
}

}  // namespace aliquot::tools
