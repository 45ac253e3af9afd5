// Where a model's bytes come from: its file or the caller's memory, and its external data.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/formats/file.h"

namespace aliquot::internal {

// Used by one thread. Errors name no file.
class ModelSource {
 public:
  // `stop` is as for InputFile, and so is the life of the bytes.
  static absl::StatusOr<ModelSource> Open(const std::string& path, std::stop_token stop = {});
  explicit ModelSource(std::span<const std::byte> bytes, const std::stop_token& stop)
      : file_(bytes, stop) {}

  const std::string& path() const { return path_; }  // Empty for bytes.
  const InputFile& file() const { return file_; }

  // The file that the model calls `location`, of which the caller will read `bytes`. Valid until
  // the next call. Fails if it is not in the model's folder.
  absl::StatusOr<const InputFile*> External(const std::string& location, size_t bytes);
  // Of those that were asked for.
  std::vector<std::string> ExternalPaths() const;

  // Each reads files whole and gives their hash: the model's, or all of its external ones. Whatever
  // is read from them afterwards is what was hashed, or else an error.
  absl::StatusOr<uint64_t> Seal();
  absl::StatusOr<uint64_t> SealExternal(const std::set<std::string>& locations, uint64_t seed);

 private:
  struct Data {
    InputFile::Digest digest;  // Null until it is sealed.
    uint64_t bytes_read = 0;
  };

  ModelSource(std::string path, InputFile file, std::stop_token stop)
      : path_(std::move(path)), file_(std::move(file)), stop_(std::move(stop)) {}

  std::string path_;
  InputFile file_;
  std::stop_token stop_;
  InputFile::Digest digest_;  // Null until it is sealed.
  bool is_sealed_ = false;
  std::map<std::string, std::string> real_paths_;  // By location.
  std::map<std::string, Data> data_;               // By real path.
  // One at a time, since a model may have a file for each tensor.
  std::string open_path_;
  std::optional<InputFile> open_;
};

}  // namespace aliquot::internal
