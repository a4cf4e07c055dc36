#include "runtime/truncation.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace sapwood {
namespace {

thread_local volatile sig_atomic_t is_guarded = 0;
struct sigaction previous_action;
const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);

void on_bus_error(int, siginfo_t* info, void*) {
  void* page = reinterpret_cast<void*>(uintptr_t(info->si_addr) / page_bytes * page_bytes);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (is_guarded && mmap(page, page_bytes, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  sigaction(SIGBUS, &previous_action, nullptr);
  raise(SIGBUS);
}

int install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGBUS, &action, &previous_action);
}

}  // namespace

TruncationGuard::TruncationGuard() {
  [[maybe_unused]] static const int installed = install_handler();
  is_guarded = 1;
}

TruncationGuard::~TruncationGuard() { is_guarded = 0; }

}  // namespace sapwood
