// Asks Linux to back big tables with huge pages: with small ones, each random row misses the TLB.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tf_sparse_opt/kernels/math/functor.h"

namespace tso {

// Whether the system's setting, which is in the file `path`, allows huge pages. It must be checked
// here, because MADV_COLLAPSE ignores it.
inline bool AllowsHugePages(const char* path = "/sys/kernel/mm/transparent_hugepage/enabled") {
  char setting[64] = {};
  if (std::FILE* file = std::fopen(path, "r")) {
    if (std::fgets(setting, sizeof setting, file) == nullptr) setting[0] = 0;
    std::fclose(file);
  }
  return std::strstr(setting, "[always]") || std::strstr(setting, "[madvise]");
}

class HugePages {
 public:
  // The most buffers that one variable has: its slots, the other buffers of a `Table`, and its
  // stamps.
  static constexpr size_t kMostInputs = kMaxSlots + 5;

  // Call with each buffer on each step. One that has stayed in place for a few steps is advised
  // once; one that its owner keeps replacing is not worth it.
  void Notice(size_t input, void* data, size_t bytes) {
    if (disabled_ || bytes < kFewestBytes || input >= kMostInputs) return;
    Seen& seen = seen_[input];
    if (seen.data.exchange(data) != data) seen.steps = 0;
    if (++seen.steps == kSteps && AllowsHugePages()) Advise(data, bytes);
  }

 private:
  static constexpr size_t kPage = 2 << 20, kFewestBytes = 2 * kPage;
  static constexpr int64_t kSteps = 3;
  static inline const bool disabled_ = std::getenv("TF_SPARSE_OPT_NO_HUGE_PAGES") != nullptr;

  // A forked child could inherit a mutex as held. A race here at worst mistimes the advice.
  struct Seen {
    std::atomic<void*> data{nullptr};
    std::atomic<int64_t> steps{0};
  };

  // Only advice: where the system declines, nothing changes.
  static void Advise([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1; older headers lack the name.
    const auto address = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (address + kPage - 1) / kPage * kPage;
    const uintptr_t end = (address + bytes) / kPage * kPage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
    madvise(reinterpret_cast<void*>(begin), end - begin, kCollapse);
#endif
  }

  Seen seen_[kMostInputs];
};

}  // namespace tso
