// libFuzzer's entry point for each of aliquot's readers. ALIQUOT_FUZZ names the one to use.
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "aliquot/allocator/status.h"
#include "aliquot/runtime/onnx/import.h"
#include "aliquot/safety/check.h"
#include "runtime/formats/model_file.h"
#include "runtime/formats/npy.h"
#include "tools/trace/export.h"
#include "tools/trace/input.h"
#include "tools/trace/summary.h"

namespace aliquot {
namespace {

// A trace, a snapshot or a profile: the contents decide.
void ReadRecording(const std::string& path) {
  namespace trace = tools::trace;
  const auto summarize = [](trace::Replay& replay, std::ostream& out) {
    return trace::Summarize({&replay, 1}, {}, out);
  };
  const auto report = [](trace::Replay& replay, std::ostream& out) {
    return trace::WriteReport({&replay, 1}, out);
  };
  for (const auto write : {+summarize, +report, trace::WriteLifetimes}) {
    const auto readers = trace::OpenRecording(path);
    if (!readers.ok()) return;
    trace::Replay replay(*readers->back(), {});
    std::ostringstream out;
    if (!write(replay, out).ok()) return;
  }
}

// Loading also checks every node, folds constants and plans.
void Load(const std::string& path) {
  absl::StatusOr<Graph> graph = internal::ImportModel(path);
  if (!graph.ok()) return;
  CheckTensorFlowWiring(*graph).IgnoreError();
  Model::Create(*std::move(graph)).IgnoreError();
}

// By the extension of the files that each reads.
const std::map<std::string, void (*)(const std::string&)> kReaders = {
    {"npy", [](const std::string& path) { internal::ReadNpy(path).IgnoreError(); }},
    {"trace", ReadRecording},
    {"pickle", ReadRecording},
    {"json", ReadRecording},
    {"onnx",
     [](const std::string& path) {
       ReadOnnxTensor(path).IgnoreError();
       Load(path);
     }},
    {"pb", Load},
    {"pbtxt", Load},
};

}  // namespace
}  // namespace aliquot

// It writes each input to a file in the working folder.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const kind = std::getenv("ALIQUOT_FUZZ");
  static const auto read = aliquot::kReaders.at(kind != nullptr ? kind : "");
  static const std::string path = aliquot::Text("input-", getpid(), ".", kind);
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  read(path);
  unlink(path.c_str());
  return 0;
}
