// The file that a trace is written to.
#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>

namespace aliquot::internal::trace {

// The program may close the descriptor, as a daemon does, and open a file of its own under the same
// number. That file is never written or closed: the trace's own is opened again by its path.
//
// Each method returns 0 or an error's number, and raises no signal. Not thread-safe.
class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { Close(); }

  bool is_open() const { return descriptor_ >= 0; }

  // Creates or replaces it. `path` is absolute, and no file is open.
  int Create(std::string path);

  // EBADF if the descriptor was closed, and the path does not lead to the trace as it was left.
  int Append(std::string_view bytes);

  int Close();

 private:
  bool IsTheTrace(const struct stat& about) const;
  bool HoldsTheTrace(int descriptor) const;
  bool Reopen();

  std::string path_;
  int descriptor_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  off_t written_ = 0;
};

}  // namespace aliquot::internal::trace
