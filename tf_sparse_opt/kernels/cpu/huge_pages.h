// Asks Linux to back big tables with huge pages: with small ones, each random row misses the TLB.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <vector>

namespace tso {

class HugePages {
 public:
  // Call with each buffer on each step. One that has stayed in place for a few steps is advised
  // once; one that its owner keeps replacing is not worth it.
  void Notice(size_t input, void* data, size_t bytes) {
    static const bool disabled = std::getenv("TF_SPARSE_OPT_NO_HUGE_PAGES") != nullptr;
    if (disabled || bytes < kFewestBytes) return;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (input >= seen_.size()) seen_.resize(input + 1);
    Seen& seen = seen_[input];
    if (seen.data != data) seen = {data, 0};
    if (++seen.steps == kSteps) Advise(data, bytes);
  }

 private:
  static constexpr size_t kPage = 2 << 20, kFewestBytes = 8 * kPage;
  static constexpr int64_t kSteps = 3;

  struct Seen {
    void* data = nullptr;
    int64_t steps = 0;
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

  std::mutex mutex_;
  std::vector<Seen> seen_;
};

}  // namespace tso
