#include "tools/trace/input.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>

#include "aliquot/allocator/status.h"
#include "allocator/system/byte_size.h"
#include "tools/trace/import/import.h"

namespace aliquot::tools::trace {
namespace {

// The bytes of a file, unzipped if need be.
class Unzipper {
 public:
  Unzipper(std::string path, gzFile file) : path_(std::move(path)), file_(file) {
    std::error_code error;
    file_bytes_ = std::filesystem::file_size(path_, error);
    if (error) file_bytes_ = 0;
  }
  Unzipper(const Unzipper&) = delete;
  Unzipper& operator=(const Unzipper&) = delete;
  ~Unzipper() {
    EraseProgress();
    gzclose(file_);
  }

  // The first byte, or -1, which is left to be read again.
  int Peek() { return gzungetc(gzgetc(file_), file_); }

  absl::StatusOr<size_t> Read(char* buffer, size_t bytes) {
    const size_t count = gzfread(buffer, 1, bytes, file_);
    int error = Z_OK;
    const char* message = gzerror(file_, &error);
    if (error != Z_OK && error != Z_BUF_ERROR) return Invalid(message);  // It has the path.
    count < bytes ? EraseProgress() : ShowProgress();
    return count;
  }

  absl::StatusOr<std::string> ReadAll() {
    absl::Status too_large =
        Invalid(path_, ": PyTorch's recordings are read up to ",
                internal::FormatBytes(kMaxImportBytes), ", unzipped; record fewer steps");
    if (file_bytes_ > kMaxImportBytes) return too_large;
    constexpr size_t kChunk = size_t{1} << 20;
    std::string bytes;
    bytes.reserve(file_bytes_ + kChunk);
    for (size_t count = kChunk; count == kChunk;) {
      const size_t before = bytes.size();
      bytes.resize(before + kChunk);
      ALIQUOT_ASSIGN_OR_RETURN(count, Read(bytes.data() + before, kChunk));
      bytes.resize(before + count);
      if (bytes.size() > kMaxImportBytes) return too_large;
    }
    return bytes;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kProgressInterval{300};

  void ShowProgress() {
    if (Clock::now() < next_progress_ || isatty(STDERR_FILENO) == 0) return;
    next_progress_ = Clock::now() + kProgressInterval;
    EraseProgress();
    progress_shown_ = true;
    const std::string done = file_bytes_ > 0 ? Text(100 * gzoffset(file_) / file_bytes_, '%')
                                             : internal::FormatBytes(gztell(file_));
    std::fprintf(stderr, "Reading the trace: %s", done.c_str());
  }

  void EraseProgress() {
    if (std::exchange(progress_shown_, false)) std::fputs("\r\033[K", stderr);
  }

  std::string path_;
  gzFile file_;
  uint64_t file_bytes_ = 0;  // 0 for a pipe.
  Clock::time_point next_progress_ = Clock::now() + kProgressInterval;
  bool progress_shown_ = false;
};

absl::StatusOr<std::shared_ptr<Unzipper>> OpenBytes(const std::string& path) {
  gzFile file = gzopen(path.c_str(), "rbe");
  if (file == nullptr) return Invalid(path, ": ", std::strerror(errno));
  return std::make_shared<Unzipper>(path, file);
}

absl::StatusOr<std::unique_ptr<Reader>> OpenTraceFile(const std::string& path,
                                                      const std::shared_ptr<Unzipper>& input) {
  return internal::trace::ReadTrace(
      path, [input](char* buffer, size_t bytes) { return input->Read(buffer, bytes); });
}

// When the trace began, or nothing if the file is no trace.
std::optional<uint64_t> StartOfTrace(const std::filesystem::directory_entry& file) {
  std::error_code error;
  if (!file.is_regular_file(error)) return std::nullopt;
  const auto input = OpenBytes(file.path());
  if (!input.ok()) return std::nullopt;
  const auto reader = OpenTraceFile(file.path(), *input);
  return reader.ok() ? std::optional((*reader)->origin().started) : std::nullopt;
}

// In the order in which they began.
template <typename Wanted>
std::vector<std::string> ListTraces(const std::filesystem::path& folder, uint64_t since,
                                    Wanted wanted) {
  std::vector<std::pair<uint64_t, std::string>> found;
  std::error_code error;
  std::filesystem::directory_iterator file(folder.empty() ? "." : folder, error);
  for (; !error && file != std::filesystem::directory_iterator(); file.increment(error)) {
    if (!wanted(file->path().filename().string())) continue;
    const std::optional<uint64_t> started = StartOfTrace(*file);
    if (started && *started >= since)
      found.emplace_back(*started, folder / file->path().filename());
  }
  std::ranges::sort(found);
  std::vector<std::string> paths;
  paths.reserve(found.size());
  for (auto& [started, path] : found) paths.push_back(std::move(path));
  return paths;
}

absl::StatusOr<Readers> ImportRecording(const std::string& path, std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);  // An editor's byte order mark.
  const size_t start = bytes.find_first_not_of(" \t\r\n");
  const bool is_json =
      start != std::string_view::npos && (bytes[start] == '{' || bytes[start] == '[');
  if (bytes.starts_with("\xfd"
                        "7zXZ"))
    return Invalid("it is packed with xz: unpack it with `xz -d`");
  if (bytes.starts_with("PK")) {
    return Invalid("it is a zip archive, as `torch.save` writes: save a snapshot with ",
                   "`torch.cuda.memory._dump_snapshot` or `pickle.dump`");
  }
  if (!is_json && !bytes.starts_with('\x80')) {
    return Invalid("not an aliquot trace, nor PyTorch's memory snapshot or its profiler's JSON");
  }
  ALIQUOT_ASSIGN_OR_RETURN(Document document, is_json ? ParseJson(bytes) : ParsePickle(bytes));
  const Value root = document.root();
  const Value first = root.kind == Value::kList && !document.Items(root).empty()
                          ? document.Items(root)[0]
                          : Value();
  if (document.Get(root, "segments") || document.Get(first, "blocks")) {
    return ImportSnapshot(path, document);
  }
  if (document.Get(root, "traceEvents") || document.Get(first, "ph")) {
    return ImportProfile(path, document);
  }
  return Invalid("not an aliquot trace, and it has neither the `segments` of a memory snapshot ",
                 "nor the `traceEvents` of the profiler's `export_chrome_trace`");
}

}  // namespace

absl::StatusOr<Readers> OpenRecording(const std::string& path) {
  ALIQUOT_ASSIGN_OR_RETURN(const std::shared_ptr<Unzipper> input, OpenBytes(path));
  const int first = input->Peek();
  if (first < 0 || static_cast<char>(first) == internal::trace::kMagic[0]) {
    Readers readers(1);
    ALIQUOT_ASSIGN_OR_RETURN(readers[0], OpenTraceFile(path, input));
    return readers;
  }
  ALIQUOT_ASSIGN_OR_RETURN(const std::string bytes, input->ReadAll());
  absl::StatusOr<Readers> readers = ImportRecording(path, bytes);
  if (!readers.ok()) return Annotate(readers.status(), path);
  return readers;
}

absl::StatusOr<std::vector<std::string>> TracesInFolder(const std::string& folder) {
  std::vector<std::string> paths = ListTraces(folder, 0, [](const std::string&) { return true; });
  if (paths.empty()) return Invalid(folder, ": there is no trace in this folder");
  return paths;
}

std::vector<std::string> TracesOfWorkers(const Origin& origin) {
  if (origin.kind != Origin::Kind::kTrace) return {};
  const std::filesystem::path path = origin.path;
  const std::string stem = path.stem().string() + '.';
  const std::string extension = path.extension();
  return ListTraces(path.parent_path(), origin.started, [&](std::string_view name) {
    if (name.size() <= stem.size() + extension.size() || !name.starts_with(stem) ||
        !name.ends_with(extension)) {
      return false;
    }
    name = name.substr(stem.size(), name.size() - stem.size() - extension.size());
    if (name.starts_with("rank")) name.remove_prefix(4);
    return name.find_first_not_of("0123456789.") == std::string_view::npos;
  });
}

}  // namespace aliquot::tools::trace
