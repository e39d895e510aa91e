#include "tf_sparse_opt/kernels/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace tso {
namespace {

int UsableCores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

struct Job {
  const Task& task;
  const int64_t count;
  // The framework's threads flush denormals. Helpers must round as the caller does, or the result
  // would depend on which thread took which task.
  std::fenv_t rounding{};
  std::atomic<int64_t> next{0};
  std::atomic<int> helping{0};

  void Drain(int worker = 0) {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i, worker);
  }
};

// Helpers sleep soon after a job. The caller never waits for one to wake: it starts on the tasks
// itself, and waits only for helpers that have joined in.
class Pool {
 public:
  int cores() const { return cores_; }

  void Run(Job& job, int helpers) {
    // While another op has the helpers, the framework is already running ops side by side.
    const std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (!turn.owns_lock()) return job.Drain();

    Grow(helpers);
    KeepHelpersOffThisCore();
    std::fegetenv(&job.rounding);
    Offer(&job, helpers);
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
    job.Drain();
    Offer(nullptr, 0);
    while (job.helping.load(std::memory_order_acquire) != 0) std::this_thread::yield();
  }

 private:
  void Offer(Job* job, int vacancies) {
    const std::lock_guard<std::mutex> lock(mutex_);
    job_ = job;
    vacancies_ = vacancies;
  }

  void Grow(int helpers) {
    try {
      while (static_cast<int>(helpers_.size()) < helpers) {
        helpers_.emplace_back([this] { Help(); });
        avoided_core_ = -1;
      }
    } catch (const std::system_error&) {
      // No more threads are to be had; those that exist do the work.
    }
  }

  // The framework's threads spin for a while after each op. With few cores that leaves none idle,
  // and Linux then tends to wake a helper on the caller's core, where it is of no use.
  void KeepHelpersOffThisCore() {
#ifdef __linux__
    constexpr size_t kFewHelpers = 3;
    const int core = sched_getcpu();
    cpu_set_t cores;
    if (helpers_.size() > kFewHelpers || core < 0 || core == avoided_core_) return;
    avoided_core_ = core;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < 2) return;
    CPU_CLR(core, &cores);
    for (auto& helper : helpers_)
      pthread_setaffinity_np(helper.native_handle(), sizeof cores, &cores);
#endif
  }

  void Help() {
    for (;;) {
      // One op often has several jobs in a row, and waking takes longer than many of them.
      const auto until = std::chrono::steady_clock::now() + kLinger;
      while (vacancies_.load(std::memory_order_relaxed) == 0 &&
             std::chrono::steady_clock::now() < until) {
      }
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [this] { return vacancies_ > 0; });
      const int worker = vacancies_--;
      Job& job = *job_;
      job.helping.fetch_add(1, std::memory_order_relaxed);
      lock.unlock();
      std::fesetenv(&job.rounding);
      job.Drain(worker);
      job.helping.fetch_sub(1, std::memory_order_release);
    }
  }

  static constexpr std::chrono::microseconds kLinger{30};

  const int cores_ = UsableCores();

  std::mutex turn_;
  std::vector<std::thread> helpers_;
  int avoided_core_ = -1;

  std::mutex mutex_;
  std::condition_variable wake_;
  Job* job_ = nullptr;
  std::atomic<int> vacancies_{0};
};

// Never destroyed: its threads outlive main().
std::atomic<Pool*> current_pool{nullptr};

// A forked child has none of the helpers, and the pool's mutexes may be held by threads that it
// does not have either. So it abandons that pool, and makes its own when it needs one.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

// Takes no lock, not even that of a local static, which a child could inherit as held.
Pool& ThisProcessPool() {
  Pool* pool = current_pool;
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace

int Workers(int64_t count, int threads) {
  return std::min<int64_t>(count, threads > 0 ? threads : ThisProcessPool().cores());
}

void ParallelFor(int64_t count, int threads, const Task& task) {
  Job job{task, count};
  const int helpers = Workers(count, threads) - 1;
  helpers > 0 ? ThisProcessPool().Run(job, helpers) : job.Drain();
}

}  // namespace tso
