// The scheduler behind cuda_on_cpu.h. To ThreadSanitizer the fibers are threads that only barriers order.
#include "cuda_on_cpu.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <vector>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TSAN(call) call
#else
#define TSAN(call)
#endif

Axis threadIdx, blockIdx, blockDim, gridDim;

// While tests/mock_gpu has set this, launches go to its driver and do not run.
extern "C" {
__attribute__((visibility("default"))) int (*divert_launch)(const char*, unsigned, int, int, fusedformer::Stream);
}

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kWarp = 32, kStackBytes = 64 << 10;
constexpr int kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 227 << 10;

struct Barrier {
  unsigned waiting, meetings;
  char clocks[2];  // addresses for ThreadSanitizer; two, so that a thread that runs ahead orders nothing
};

struct Fiber {
  ucontext_t context;
  void* tsan;
  bool created, finished;
  const Barrier* blocked_on;
  unsigned blocked_at;
};

Fiber scheduler, fibers[kMaxThreads];
Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];
TSAN(char block_start; char block_end;)
const std::function<void()>* kernel_body;
void* shared;
std::map<const void*, int> allowed_shared_bytes;
std::string launch_log;

UNWATCHED void switch_to(Fiber& from, Fiber& to) {
  TSAN(__tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &to.context);
}

UNWATCHED void run_threads_forever() {
  for (Fiber& self = fibers[threadIdx.x];; switch_to(self, scheduler)) {
    TSAN(__tsan_acquire(&block_start));
    (*kernel_body)();
    TSAN(__tsan_release(&block_end));
    self.finished = true;
  }
}

UNWATCHED void create(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&fiber.context, run_threads_forever, 0);
  TSAN(fiber.tsan = __tsan_create_fiber(0));
  fiber.created = true;
}

UNWATCHED void wait(Barrier& barrier, unsigned parties) {
  if (++barrier.waiting == parties) {
    barrier.waiting = 0;
    barrier.meetings++;
    return;
  }
  Fiber& self = fibers[threadIdx.x];
  self.blocked_on = &barrier;
  self.blocked_at = barrier.meetings;
  switch_to(self, scheduler);
  self.blocked_on = nullptr;
}

UNWATCHED void run_block() {
  TSAN(scheduler.tsan = __tsan_get_current_fiber());
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    if (!fibers[thread].created) create(fibers[thread]);
    fibers[thread].finished = false;
  }
  TSAN(__tsan_release(&block_start));
  for (unsigned running = blockDim.x; running > 0;) {
    bool progress = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished || (fiber.blocked_on && fiber.blocked_on->meetings == fiber.blocked_at)) continue;
      switch_to(scheduler, fiber);
      running -= fiber.finished;
      progress = true;
    }
    if (!progress) {
      std::fputs("emulator: some threads wait at a barrier that others never reach\n", stderr);
      std::abort();
    }
  }
  TSAN(__tsan_acquire(&block_end));
}

}  // namespace

UNWATCHED void meet_warp() { wait(warp_barriers[threadIdx.x / kWarp], kWarp); }
UNWATCHED unsigned warp_meetings() { return warp_barriers[threadIdx.x / kWarp].meetings; }
void* shared_memory() { return shared; }
void allow_shared_memory(const void* kernel, int bytes) { allowed_shared_bytes[kernel] = bytes; }

void launch(const char* name, const void* kernel, unsigned blocks, int threads, int shared_bytes,
            fusedformer::Stream stream, const std::function<void()>& body) {
  const int allowed = allowed_shared_bytes.try_emplace(kernel, kDefaultSharedBytes).first->second;
  if (blocks == 0 || threads <= 0 || threads > kMaxThreads || threads % kWarp || shared_bytes < 0 ||
      shared_bytes > allowed || allowed > kMostSharedBytes) {
    throw std::runtime_error(std::string(name) + ": invalid argument");
  }
  if (divert_launch) {
    const int error = divert_launch(name, blocks, threads, shared_bytes, stream);
    if (error) throw std::runtime_error(std::string(name) + " failed");
    return;
  }
  launch_log += std::string(name) + " ";
  gridDim.x = blocks, blockDim.x = threads, kernel_body = &body;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    std::vector<unsigned char> memory(shared_bytes, 0xff);  // NaN in every dtype, and of a size that ASan guards
    shared = memory.data();
    run_block();
  }
}

}  // namespace emulator

UNWATCHED void __syncthreads() {
  using emulator::block_barrier;
  TSAN(char* clock = &block_barrier.clocks[block_barrier.meetings % 2]);
  TSAN(__tsan_release(clock));
  emulator::wait(block_barrier, blockDim.x);
  TSAN(__tsan_acquire(clock));
}

std::string fusedformer::device_problem() { return ""; }

// The names of the kernels launched so far, for ctypes.
extern "C" __attribute__((visibility("default"))) const char* launch_log() { return emulator::launch_log.c_str(); }
