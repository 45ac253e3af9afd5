// A file has a header, a stamp for each source, the graph's index and, from a page boundary on, its
// data. It is written under another name and renamed, so a file that is mapped never changes.
#include "runtime/weights/weight_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include <absl/strings/str_format.h>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/graph_index.h"
#include "runtime/weights/stamp.h"

namespace aliquot::internal {

// A checksum of the sources of the runtime and the ops, which the build generates.
extern const char kSourceChecksum[];

namespace {

struct CacheHeader {
  uint64_t key = 0;  // Of the build and the request.
  uint64_t sources = 0;
  uint64_t index_bytes = 0;
  uint64_t data_offset = 0;
  uint64_t data_bytes = 0;
  uint64_t data_hash = 0;
  // The time that the file was given. With any other it may have been written to, and its data is
  // checked.
  int64_t modified = 0;
  uint64_t hash = 0;  // Of all that precedes the data, with 0 here.
};

std::vector<std::string (*)()>& PackingConditions() {
  static std::vector<std::string (*)()> conditions;
  return conditions;
}

uint64_t HashText(std::string_view text, uint64_t seed = 0) {
  return HashBytes(std::as_bytes(std::span(text)), seed);
}

uint64_t HashOfFront(CacheHeader header, std::span<const FileStamp> stamps,
                     std::string_view index) {
  header.hash = 0;
  return HashText(index, HashBytes(as_bytes(stamps), HashBytes(as_bytes(std::span(&header, 1)))));
}

absl::Status LastError() { return absl::UnavailableError(std::strerror(errno)); }

// The large constants of which a step reads only the rows that it gathers.
std::vector<std::span<const std::byte>> LookupTables(const Graph& graph) {
  const GraphIndex index(graph);
  std::vector<std::span<const std::byte>> tables;
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const Tensor& table = graph.values[id].constant;
    const auto gathers = [&](int reader) {
      const Node& node = graph.nodes[reader];
      return node.op.find("Gather") != std::string::npos && node.inputs[0] == id;
    };
    if (table.bytes() >= kHugePageBytes && std::ranges::all_of(index.readers(id), gathers)) {
      tables.emplace_back(table.raw(), table.bytes());
    }
  }
  return tables;
}

// `is_new` says that the file was just written, and so is all in the page cache.
std::optional<PackedGraph> MapCacheFile(const std::string& path, uint64_t key, bool is_new) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  CacheHeader header;
  if (!file.ok() || !file->Read(0, as_writable_bytes(std::span(&header, 1))).ok()) return {};
  const uint64_t size = file->size();
  if (header.key != key || header.sources > size / sizeof(FileStamp) || header.index_bytes > size ||
      header.data_offset > size || header.data_bytes != size - header.data_offset) {
    return {};
  }
  std::vector<FileStamp> stamps(header.sources);
  std::string index(header.index_bytes, '\0');
  const std::span<std::byte> stamp_bytes = as_writable_bytes(std::span(stamps));
  if (!file->Read(sizeof header, stamp_bytes).ok() ||
      !file->Read(sizeof header + stamp_bytes.size(), as_writable_bytes(std::span(index))).ok() ||
      HashOfFront(header, stamps, index) != header.hash) {
    return {};
  }
  struct stat about = {};
  fstat(file->descriptor(), &about);
  if (about.st_mtim.tv_sec != header.modified || about.st_mtim.tv_nsec != 0) {
    const absl::StatusOr<uint64_t> hash = HashFile(*file, header.data_offset);
    if (!hash.ok() || *hash != header.data_hash) return {};
  }

  void* const pages = mmap(nullptr, size, PROT_READ, MAP_SHARED, file->descriptor(), 0);
  if (pages == MAP_FAILED) return {};
  const std::shared_ptr<void> mapping(pages, [size](void* start) { UnmapPages(start, size); });
  auto* const start = static_cast<std::byte*>(pages);
  std::optional<PackedGraph> packed =
      DecodeGraph(index, {start + header.data_offset, header.data_bytes}, mapping);
  if (!packed || !std::ranges::equal(stamps, packed->sources, &FileStamp::Matches)) return {};

  // A fault reads ahead, and maps the neighbours that are in the page cache: neither suits a table.
  for (const std::span<const std::byte> table : LookupTables(packed->graph)) {
    const size_t begin = RoundUp<size_t>(table.data() - start, SystemPageBytes());
    const size_t bytes = table.size() - SystemPageBytes();
    madvise(start + begin, bytes, MADV_RANDOM);
    if (!is_new) continue;
    posix_fadvise(file->descriptor(), static_cast<off_t>(begin), static_cast<off_t>(bytes),
                  POSIX_FADV_DONTNEED);
  }
  return packed;
}

// The file that will become a cache. Whoever locks it is the one writer, and one that a killed
// writer left is taken over by the next.
class CacheDraft {
 public:
  explicit CacheDraft(const std::string& target) : target_(target), path_(target + ".part") {}
  CacheDraft(const CacheDraft&) = delete;
  CacheDraft& operator=(const CacheDraft&) = delete;
  ~CacheDraft() {
    if (is_mine_) unlink(path_.c_str());
    Close();
  }

  absl::Status Lock() {
    std::error_code error;
    create_directories(std::filesystem::path(path_).parent_path(), error);
    if (error) return absl::UnavailableError(error.message());
    // The writer that is waited for renames or removes the file.
    while (!is_mine_) {
      Close();
      descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
      if (descriptor_ < 0) return LastError();
      if (flock(descriptor_, LOCK_EX) != 0) {
        if (errno == EINTR) continue;
        return LastError();
      }
      struct stat held = {}, named = {};
      if (fstat(descriptor_, &held) != 0) return LastError();
      is_mine_ = stat(path_.c_str(), &named) == 0 && named.st_ino == held.st_ino;
    }
    return absl::OkStatus();
  }

  absl::Status Publish(const GraphImage& image, std::span<const FileStamp> stamps, uint64_t key) {
    const size_t index_offset = sizeof(CacheHeader) + stamps.size_bytes();
    CacheHeader header{.key = key,
                       .sources = stamps.size(),
                       .index_bytes = image.index.size(),
                       .data_offset = RoundUp(index_offset + image.index.size(), SystemPageBytes()),
                       .data_bytes = image.data_bytes,
                       .modified = (time(nullptr) - 2) / 2 * 2};
    ALIQUOT_RETURN_IF_ERROR(Reserve(header.data_offset + header.data_bytes));
    for (const auto& [offset, bytes] : image.pieces) {
      ALIQUOT_RETURN_IF_ERROR(Write(header.data_offset + offset, bytes));
    }
    ALIQUOT_ASSIGN_OR_RETURN(const InputFile written, InputFile::Open(path_));
    ALIQUOT_ASSIGN_OR_RETURN(header.data_hash, HashFile(written, header.data_offset));
    header.hash = HashOfFront(header, stamps, image.index);
    ALIQUOT_RETURN_IF_ERROR(Write(0, as_bytes(std::span(&header, 1))));
    ALIQUOT_RETURN_IF_ERROR(Write(sizeof header, as_bytes(stamps)));
    ALIQUOT_RETURN_IF_ERROR(Write(index_offset, as_bytes(std::span(image.index))));

    const timespec times[] = {{0, UTIME_OMIT}, {header.modified, 0}};
    futimens(descriptor_, times);
    if (fsync(descriptor_) != 0 || rename(path_.c_str(), target_.c_str()) != 0) return LastError();
    is_mine_ = false;
    return absl::OkStatus();
  }

 private:
  absl::Status Reserve(uint64_t bytes) const {
    // Past this limit the process would be sent SIGXFSZ.
    rlimit limit = {};
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
      return absl::UnavailableError(std::strerror(EFBIG));
    }
    if (ftruncate(descriptor_, 0) != 0) return LastError();
    errno = posix_fallocate(descriptor_, 0, static_cast<off_t>(bytes));
    return errno == 0 ? absl::OkStatus() : LastError();
  }

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t put =
          pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (put < 0 && errno == EINTR) continue;
      if (put < 0) return LastError();
      bytes = bytes.subspan(put);
      offset += put;
    }
    return absl::OkStatus();
  }

  // A child that was forked meanwhile shares the lock, so closing alone would not end it.
  void Close() {
    if (descriptor_ < 0) return;
    flock(descriptor_, LOCK_UN);
    close(std::exchange(descriptor_, -1));
  }

  const std::string target_;
  const std::string path_;
  int descriptor_ = -1;
  bool is_mine_ = false;
};

absl::Status SaveToCache(CacheDraft& draft, const PackedGraph& packed, uint64_t key,
                         std::chrono::system_clock::time_point since) {
  std::vector<FileStamp> stamps;
  stamps.reserve(packed.sources.size());
  for (const std::string& source : packed.sources) {
    const absl::StatusOr<FileStamp> stamp = FileStamp::Of(source, since);
    if (!stamp.ok()) return Annotate(stamp.status(), source);
    stamps.push_back(*stamp);
  }
  return draft.Publish(EncodeGraph(packed), stamps, key);
}

}  // namespace

void RegisterPackingCondition(std::string (*describe)()) {
  PackingConditions().push_back(describe);
}

absl::StatusOr<PackedGraph> PackThroughCache(const CacheRequest& request,
                                             absl::FunctionRef<absl::StatusOr<PackedGraph>()> pack,
                                             std::vector<std::string>& warnings) {
  // Different CPUs keep their files side by side. A new build replaces the old one's.
  uint64_t name = HashText(request.identity);
  for (const auto describe : PackingConditions()) name = HashText(describe(), name);
  const uint64_t key = HashText(Text(kSourceChecksum, NamesOfLoadPasses()), name);
  const std::string path =
      absl::StrFormat("%s/%.64s-%016x.weights", request.folder, request.label, name);
  std::optional<PackedGraph> mapped = MapCacheFile(path, key, /*is_new=*/false);
  if (mapped) return *std::move(mapped);

  CacheDraft draft(path);
  absl::Status status = draft.Lock();
  if (status.ok()) mapped = MapCacheFile(path, key, /*is_new=*/false);
  if (mapped) return *std::move(mapped);
  const auto since = WaitForFileClock();
  ALIQUOT_ASSIGN_OR_RETURN(PackedGraph packed, pack());
  if (status.ok()) status = SaveToCache(draft, packed, key, since);
  if (status.ok()) mapped = MapCacheFile(path, key, /*is_new=*/true);
  if (mapped) return *std::move(mapped);
  warnings.push_back(Text("the weights stay in memory, since they could not be cached in ",
                          request.folder, ": ",
                          status.ok() ? "the file cannot be mapped" : status.message()));
  return packed;
}

}  // namespace aliquot::internal
