// Gives XLA on a CPU the call by which it launches PTX. In place of PTX it takes a library's path.
//
// Each thread runs for as long as it can before the next starts, so a missing barrier shows.

#include "threads.h"

#include <dlfcn.h>
#include <ucontext.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

thread_local Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStack = 1 << 17;
using Kernel = void (*)(void**);

std::atomic<int> most_blocks{3};

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStack]};
  enum { kReady, kInWarpBarrier, kInBlockBarrier, kDone } state;
  uint32_t mask;
  int distance;
  uint64_t brought, taken;
};

struct Block {
  ucontext_t scheduler;
  std::vector<Fiber> fibers;
  Kernel kernel;
  void** buffers;
};
thread_local Block block;

void Yield() { swapcontext(&block.fibers[threadIdx.x].context, &block.scheduler); }

void Thread() {
  block.kernel(block.buffers);
  block.fibers[threadIdx.x].state = Fiber::kDone;
  Yield();
}

// False if some threads wait for others that never come.
bool RunBlock() {
  for (Fiber& fiber : block.fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStack};
    makecontext(&fiber.context, Thread, 0);
    fiber.state = Fiber::kReady;
  }
  const auto all = [](auto state) {
    return std::all_of(block.fibers.begin(), block.fibers.end(),
                       [&](const Fiber& fiber) { return fiber.state == state; });
  };
  for (bool has_run = true; has_run;) {
    has_run = false;
    if (all(Fiber::kInBlockBarrier)) {
      for (Fiber& fiber : block.fibers) fiber.state = Fiber::kReady;
    }
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (block.fibers[threadIdx.x].state != Fiber::kReady) continue;
      swapcontext(&block.scheduler, &block.fibers[threadIdx.x].context);
      has_run = true;
    }
  }
  return all(Fiber::kDone);
}

// XLA packs buffers into one allocation. Apart, the sanitizer sees where each ends.
class Buffers {
 public:
  void Add(const ffi::AnyBuffer& buffer, bool is_result) {
    char* data = static_cast<char*>(buffer.untyped_data());
    const size_t size = buffer.size_bytes();
    const auto [copy, is_new] = copies_.try_emplace({data, size});
    if (is_new && is_result) std::fill_n(data, size, 0xff);  // A NaN, until it is written.
#ifdef __SANITIZE_ADDRESS__
    if (is_new) copy->second.assign(data, data + size);
    if (is_result) results_.emplace_back(data, &copy->second);
    data = copy->second.data();
#endif
    pointers.push_back(data);
  }
  ~Buffers() {
    for (const auto& [data, copy] : results_) std::copy(copy->begin(), copy->end(), data);
  }

  std::vector<void*> pointers;

 private:
  std::map<std::pair<char*, size_t>, std::vector<char>> copies_;
  std::vector<std::pair<char*, const std::vector<char>*>> results_;
};

ffi::Error Launch(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary config) {
  const std::string path(*config.get<std::string_view>("kernel_data"));
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) return ffi::Error::Internal(dlerror());
  Buffers buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.Add(*operands.get<ffi::AnyBuffer>(i), false);
  for (size_t i = 0; i < results.size(); ++i) buffers.Add(**results.get<ffi::AnyBuffer>(i), true);

  blockDim.x = *config.get<int32_t>("block_x");
  gridDim.x = std::min(*config.get<int32_t>("grid_x"), most_blocks.load());
  block.fibers.resize(blockDim.x);
  block.kernel = reinterpret_cast<Kernel>(dlsym(library, "Run"));
  block.buffers = buffers.pointers.data();
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
    if (!RunBlock()) return ffi::Error::Internal("Not every thread came to a barrier.");
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(Handler, Launch,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

uint64_t Exchange(uint32_t mask, uint64_t value, int distance) {
  Fiber& own = block.fibers[threadIdx.x];
  own.state = Fiber::kInWarpBarrier, own.mask = mask, own.brought = value, own.distance = distance;
  Fiber* warp = &own - threadIdx.x % kWarp;
  const auto holds = [&](unsigned lane) { return mask >> lane & 1; };
  bool is_last = true;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    const Fiber& other = warp[lane];
    is_last &= !holds(lane) || (other.state == Fiber::kInWarpBarrier && other.mask == mask &&
                                other.distance == distance && holds(lane ^ distance));
  }
  for (unsigned lane = 0; is_last && lane < kWarp; ++lane) {
    if (holds(lane)) warp[lane].taken = warp[lane ^ distance].brought;
    if (holds(lane)) warp[lane].state = Fiber::kReady;
  }
  Yield();
  return own.taken;
}

void __syncthreads() {
  block.fibers[threadIdx.x].state = Fiber::kInBlockBarrier;
  Yield();
}

extern "C" bool Register(const XLA_FFI_Api* api, const char* target) {
  return ffi::Ffi::RegisterStaticHandler(api, target, "Host", Handler) == nullptr;
}

extern "C" void SetMostBlocks(int blocks) { most_blocks = blocks; }
