#include "allocator/trace/file.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <utility>

namespace aliquot::internal::trace {
namespace {

// The system gives out the lowest free number. So at a high one the trace is never taken for a
// closed standard stream, and a thread does not get its number between a check and a write.
int OpenAtHighNumber(const std::string& path, int flags) {
  const int low = open(path.c_str(), flags | O_WRONLY | O_CLOEXEC, 0666);
  if (low < 0) return low;
  const int high = fcntl(low, F_DUPFD_CLOEXEC, std::min(getdtablesize(), 1024) / 4 * 3);
  if (high < 0) return low;
  close(low);
  return high;
}

// A closed pipe and a limit on file size also raise signals that would end the process, so those
// are held back and discarded.
int WriteAll(int descriptor, std::string_view bytes) {
  sigset_t fatal;
  sigset_t original;
  sigemptyset(&fatal);
  sigaddset(&fatal, SIGPIPE);
  sigaddset(&fatal, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &fatal, &original);
  int error = 0;
  while (!bytes.empty() && error == 0) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno != EINTR) {
      error = errno;
    }
  }
  if (error == EPIPE || error == EFBIG) {
    const timespec no_wait{};
    sigtimedwait(&fatal, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
  return error;
}

}  // namespace

int File::Create(std::string path) {
  path_ = std::move(path);
  descriptor_ = OpenAtHighNumber(path_, O_CREAT | O_TRUNC);
  struct stat about{};
  if (descriptor_ < 0 || fstat(descriptor_, &about) != 0) return errno;
  device_ = about.st_dev;
  inode_ = about.st_ino;
  written_ = 0;
  return 0;
}

int File::Append(std::string_view bytes) {
  if (!HoldsTheTrace(descriptor_) && !Reopen()) return EBADF;
  written_ += std::ssize(bytes);
  return WriteAll(descriptor_, bytes);
}

int File::Close() {
  const int descriptor = std::exchange(descriptor_, -1);
  return descriptor >= 0 && HoldsTheTrace(descriptor) && close(descriptor) != 0 ? errno : 0;
}

bool File::IsTheTrace(const struct stat& about) const {
  return about.st_dev == device_ && about.st_ino == inode_;
}

bool File::HoldsTheTrace(int descriptor) const {
  struct stat about{};
  return fstat(descriptor, &about) == 0 && IsTheTrace(about);
}

bool File::Reopen() {
  // A new file may get the inode of a deleted one, and opening a pipe may wait for ever.
  struct stat about{};
  const bool is_as_left = stat(path_.c_str(), &about) == 0 && IsTheTrace(about) &&
                          S_ISREG(about.st_mode) && about.st_size == written_;
  descriptor_ = is_as_left ? OpenAtHighNumber(path_, O_APPEND) : -1;
  return is_open();
}

}  // namespace aliquot::internal::trace
