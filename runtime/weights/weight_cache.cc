// A file has a header, the graph's index and, from a page boundary on, its data. It is written
// under another name and renamed, so a file that is mapped never changes.
#include "runtime/weights/weight_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <thread>

#include <absl/strings/str_format.h>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "runtime/formats/file.h"
#include "runtime/formats/spill.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::internal {

// A checksum of the sources of the runtime and the ops, which the build generates.
extern const char kSourceChecksum[];

namespace {

struct CacheHeader {
  uint64_t key = 0;  // As in its name.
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

uint64_t HashOfFront(CacheHeader header, std::string_view index) {
  header.hash = 0;
  return HashText(index, HashBytes(as_bytes(std::span(&header, 1))));
}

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
  if (header.key != key || header.index_bytes > size || header.data_offset > size ||
      header.data_bytes != size - header.data_offset) {
    return {};
  }
  std::string index(header.index_bytes, '\0');
  if (!file->Read(sizeof header, as_writable_bytes(std::span(index))).ok() ||
      HashOfFront(header, index) != header.hash) {
    return {};
  }
  struct stat about = {};
  fstat(file->descriptor(), &about);
  if (about.st_mtim.tv_sec != header.modified || about.st_mtim.tv_nsec != 0) {
    const absl::StatusOr<InputFile::Digest> digest = file->TakeDigest(header.data_offset);
    if (!digest.ok() || HashOf(*digest) != header.data_hash) return {};
  }

  void* const pages = mmap(nullptr, size, PROT_READ, MAP_SHARED, file->descriptor(), 0);
  if (pages == MAP_FAILED) return {};
  const std::shared_ptr<void> mapping(pages, [size](void* start) { UnmapPages(start, size); });
  auto* const start = static_cast<std::byte*>(pages);
  std::optional<PackedGraph> packed =
      DecodeGraph(index, {start + header.data_offset, header.data_bytes}, mapping);
  if (!packed) return {};
  packed->mapping = {start, size};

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

  absl::Status Lock(const std::stop_token& stop) {
    std::error_code error;
    create_directories(std::filesystem::path(path_).parent_path(), error);
    if (error) return absl::UnavailableError(error.message());
    // The writer that is waited for renames or removes the file.
    while (!is_mine_) {
      Close();
      descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
      if (descriptor_ < 0) return LastSystemError();
      while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK) return LastSystemError();
        ALIQUOT_RETURN_IF_ERROR(CheckLoadGoesOn(stop));
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      struct stat held = {}, named = {};
      if (fstat(descriptor_, &held) != 0) return LastSystemError();
      is_mine_ = stat(path_.c_str(), &named) == 0 && named.st_ino == held.st_ino;
    }
    return absl::OkStatus();
  }

  absl::Status Publish(const GraphImage& image, uint64_t key, const std::stop_token& stop) {
    CacheHeader header{
        .key = key,
        .index_bytes = image.index.size(),
        .data_offset = RoundUp(sizeof(CacheHeader) + image.index.size(), SystemPageBytes()),
        .data_bytes = image.data_bytes,
        .modified = (time(nullptr) - 2) / 2 * 2};
    if (ftruncate(descriptor_, 0) != 0) return LastSystemError();
    ALIQUOT_RETURN_IF_ERROR(ReserveInFile(descriptor_, 0, header.data_offset + header.data_bytes));
    ALIQUOT_RETURN_IF_ERROR(WriteData(image, header.data_offset, stop));
    ALIQUOT_ASSIGN_OR_RETURN(const InputFile written, InputFile::Open(path_, stop));
    ALIQUOT_ASSIGN_OR_RETURN(const auto digest, written.TakeDigest(header.data_offset));
    header.data_hash = HashOf(digest);
    header.hash = HashOfFront(header, image.index);
    ALIQUOT_RETURN_IF_ERROR(Write(0, as_bytes(std::span(&header, 1))));
    ALIQUOT_RETURN_IF_ERROR(Write(sizeof header, as_bytes(std::span(image.index))));

    const timespec times[] = {{0, UTIME_OMIT}, {header.modified, 0}};
    futimens(descriptor_, times);
    if (fsync(descriptor_) != 0 || rename(path_.c_str(), target_.c_str()) != 0)
      return LastSystemError();
    is_mine_ = false;
    return absl::OkStatus();
  }

 private:
  // In whole huge pages, which the system may then cache and map as such.
  absl::Status WriteData(const GraphImage& image, size_t start, const std::stop_token& stop) const {
    const size_t size = start + image.data_bytes;
    auto piece = image.pieces.begin();
    std::vector<std::byte> page;
    for (size_t begin = 0; begin < size; begin += kHugePageBytes) {
      const size_t end = std::min(begin + kHugePageBytes, size);
      page.assign(end - begin, std::byte{0});
      for (; piece != image.pieces.end() && start + piece->offset < end; ++piece) {
        const Tensor& tensor = *piece->tensor;
        const size_t at = start + piece->offset;
        const size_t from = std::max(at, begin), to = std::min(at + tensor.bytes(), end);
        std::memcpy(page.data() + (from - begin), tensor.raw() + (from - at), to - from);
        Shed(tensor, from - at, to - from);
        if (to < at + tensor.bytes()) break;
      }
      ALIQUOT_RETURN_IF_ERROR(CheckLoadGoesOn(stop));
      ALIQUOT_RETURN_IF_ERROR(Write(begin, page));
    }
    return absl::OkStatus();
  }

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t put =
          pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (put < 0 && errno == EINTR) continue;
      if (put < 0) return LastSystemError();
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

}  // namespace

void RegisterPackingCondition(std::string (*describe)()) {
  PackingConditions().push_back(describe);
}

absl::StatusOr<PackedGraph> PackThroughCache(const ModelOptions& options,
                                             const absl::StatusOr<uint64_t>& identity,
                                             absl::FunctionRef<absl::StatusOr<PackedGraph>()> pack,
                                             std::vector<std::string>& warnings) {
  uint64_t key = HashText(kSourceChecksum, identity.value_or(0));
  for (const auto describe : PackingConditions()) key = HashText(describe(), key);
  const std::string path = absl::StrFormat("%s/%016x.weights", options.cache_dir, key);
  absl::Status status = identity.status();
  std::optional<PackedGraph> mapped;
  if (status.ok()) mapped = MapCacheFile(path, key, /*is_new=*/false);
  if (mapped) return *std::move(mapped);

  CacheDraft draft(path);
  if (status.ok()) status = draft.Lock(options.stop);
  if (status.ok()) mapped = MapCacheFile(path, key, /*is_new=*/false);
  if (mapped) return *std::move(mapped);
  ALIQUOT_RETURN_IF_ERROR(CheckLoadGoesOn(options.stop));
  ALIQUOT_ASSIGN_OR_RETURN(PackedGraph packed, pack());
  if (status.ok()) status = draft.Publish(EncodeGraph(packed), key, options.stop);
  if (status.ok()) mapped = MapCacheFile(path, key, /*is_new=*/true);
  if (mapped) return *std::move(mapped);
  ALIQUOT_RETURN_IF_ERROR(CheckLoadGoesOn(options.stop));
  const std::string why = Text("could not be cached in ", options.cache_dir, ": ",
                               status.ok() ? "the file cannot be mapped" : status.message());
  if (options.weight_window) return Invalid("the weights can have no window, since they ", why);
  warnings.push_back("the weights stay in memory, since they " + why);
  return packed;
}

}  // namespace aliquot::internal
