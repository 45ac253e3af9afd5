#include "runtime/formats/model_source.h"

#include <climits>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "aliquot/allocator/status.h"
#include "runtime/formats/wrong_file.h"

namespace aliquot::internal {
namespace {

// Tensors may share external bytes, but a small file must not stand for a huge model.
constexpr uint64_t kMaxExternalReuse = 8;

// With its last slash; empty for a bare name.
std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

absl::StatusOr<std::string> RealPath(const std::string& path) {
  char real[PATH_MAX];
  if (realpath(path.c_str(), real) != nullptr) return std::string(real);
  return absl::NotFoundError(Text("cannot open it: ", std::strerror(errno)));
}

// Whether `file` is in a store of the Hugging Face cache that has `folder`. Both are real paths.
// The files under CACHE/REPOSITORY/snapshots are links into CACHE/REPOSITORY/blobs, whose large
// files are links into CACHE/blobs/XX, which all repositories share.
bool IsInBlobStore(const std::filesystem::path& file, std::filesystem::path folder) {
  const std::filesystem::path store = file.parent_path();
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    const std::filesystem::path repository = folder.parent_path();
    if (folder.filename() != "snapshots") continue;
    const std::filesystem::path shared = repository.parent_path() / "blobs";
    std::error_code ignored;
    if (store == repository / "blobs" ||
        (store.parent_path() == shared && exists(shared / ".huggingface-shared-blobs", ignored))) {
      return true;
    }
  }
  return false;
}

// The real path of an external file. If the model is a link, the file may also be a link to a
// neighbour of its target, as in a cache that stores files by their hash.
absl::StatusOr<std::string> Locate(const std::string& model, const std::string& location) {
  constexpr const char* kOutside = "the path leaves the model's folder";
  if (location.empty() || location.find('\0') != std::string::npos) {
    return Invalid("that is not a file name");
  }
  if (location.starts_with('/') || ("/" + location + "/").find("/../") != std::string::npos) {
    return Invalid(kOutside);
  }
  ALIQUOT_ASSIGN_OR_RETURN(std::string real, RealPath(FolderOf(model) + location));
  ALIQUOT_ASSIGN_OR_RETURN(std::string folder, RealPath(FolderOf(model) + "."));
  ALIQUOT_ASSIGN_OR_RETURN(const std::string real_model, RealPath(model));
  if (!folder.ends_with('/')) folder += '/';
  if (real.starts_with(folder) || FolderOf(real) == FolderOf(real_model)) return real;
  if (IsInBlobStore(real, folder)) return real;
  return Invalid(kOutside);
}

}  // namespace

absl::StatusOr<ModelSource> ModelSource::Open(const std::string& path, std::stop_token stop) {
  ALIQUOT_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path, stop));
  return ModelSource(path, std::move(file), std::move(stop));
}

absl::StatusOr<const InputFile*> ModelSource::External(const std::string& location, size_t bytes) {
  if (path_.empty()) return Invalid("a model that is given as bytes has no folder: give its path");
  if (!real_paths_.contains(location)) {
    if (is_sealed_) return Unsupported("a tensor in this place cannot be cached");
    ALIQUOT_ASSIGN_OR_RETURN(std::string located, Locate(path_, location));
    if (const auto stand_in = DescribeStandIn(located)) return Invalid(*stand_in);
    real_paths_[location] = std::move(located);
  }
  const std::string& real = real_paths_[location];
  Data& data = data_[real];
  if (real != open_path_) {
    ALIQUOT_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(real, stop_));
    open_.emplace(std::move(file));
    open_path_ = real;
  }
  open_->Expect(data.digest);
  if (data.bytes_read / kMaxExternalReuse > open_->size()) {
    return Invalid("tensors take more than ", kMaxExternalReuse, " times the file's size");
  }
  data.bytes_read += bytes;
  return &*open_;
}

std::vector<std::string> ModelSource::ExternalPaths() const {
  std::vector<std::string> paths;
  paths.reserve(real_paths_.size());
  for (const auto& [location, real] : real_paths_) paths.push_back(FolderOf(path_) + location);
  return paths;
}

absl::StatusOr<uint64_t> ModelSource::Seal() {
  if (digest_ == nullptr) {
    ALIQUOT_ASSIGN_OR_RETURN(digest_, file_.TakeDigest());
    file_.Expect(digest_);
  }
  return HashOf(digest_);
}

absl::StatusOr<uint64_t> ModelSource::SealExternal(const std::set<std::string>& locations,
                                                   uint64_t seed) {
  for (const std::string& location : locations) {
    ALIQUOT_ASSIGN_OR_RETURN(const InputFile* file, External(location, 0));
    InputFile::Digest& digest = data_[open_path_].digest;
    if (digest == nullptr) {
      ALIQUOT_ASSIGN_OR_RETURN(digest, file->TakeDigest());
    }
    data_[open_path_].bytes_read = 0;
    seed = HashOf(digest, seed);
  }
  is_sealed_ = true;
  return seed;
}

}  // namespace aliquot::internal
