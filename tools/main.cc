#include <sys/mman.h>
#include <unistd.h>

#include <string_view>

#include "tools/command.h"

#ifdef ALIQUOT_JEMALLOC
namespace {

// jemalloc crashes if it gets too few addresses to set itself up, as under a tight `ulimit -v`. The
// libraries' constructors already call malloc, so this has to run before them.
void ExitIfShortOfAddresses() {
  constexpr size_t kRoom = size_t{16} << 20;
  constexpr std::string_view kMessage = "aliquot: out of memory: too little is left to start\n";
  void* room = mmap(nullptr, kRoom, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room != MAP_FAILED && munmap(room, kRoom) == 0) return;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(static_cast<int>(aliquot::tools::Answer::kNo));
}

[[gnu::used, gnu::section(".preinit_array")]] void (*const kFirst)() = ExitIfShortOfAddresses;

}  // namespace
#endif

int main(int argc, char** argv) { return aliquot::tools::Dispatch(argc, argv); }
