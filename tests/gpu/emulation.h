// Runs a CUDA kernel on the CPU: one fiber per thread, one block at a time.
//
// Each warp runs as far ahead as barriers let it, in rising or in falling order, so a missing barrier shows
// as a wrong result. It covers flat launches of whole warps with full masks, and is no proof against races.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using std::fabs, std::fmax, std::fmin, std::sqrt;

static struct {
  unsigned x;
} threadIdx, blockIdx;

namespace emulation {

enum class Waits { kNo, kForWarp, kForBlock, kForever };

struct Fiber {
  bool started;
  jmp_buf place;
  Waits waits;
  unsigned shuffles;
  char offers[2][8];  // in turn, so that a shuffle needs only one wait
  char stack[1 << 15];
};

static std::unique_ptr<Fiber[]> fibers;
static jmp_buf scheduler;
static std::function<void()> body;

static void wait(Waits waits) {
  fibers[threadIdx.x].waits = waits;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

// Runs the current thread until it waits. Only its start uses a context, whose switch is a system call.
__attribute__((noinline)) static void resume() {
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, [] { body(), wait(Waits::kForever); }, 0);
  setcontext(&context);
}

// Lets these threads go on, but only if all of them wait for the same thing.
static bool release(unsigned first, unsigned count, Waits waits) {
  for (unsigned t = first; t < first + count; t++) {
    if (fibers[t].waits != waits) return false;
  }
  for (unsigned t = first; t < first + count; t++) fibers[t].waits = Waits::kNo;
  return true;
}

static bool run_block(unsigned threads, bool falling) {
  for (unsigned t = 0; t < threads; t++) fibers[t].started = false, fibers[t].shuffles = 0;
  do {
    for (unsigned done = 0; done < threads; done += 32) {
      const unsigned first = falling ? threads - 32 - done : done;
      do {
        for (unsigned lane = 0; lane < 32; lane++) {
          threadIdx.x = first + (falling ? 31 - lane : lane);
          resume();
        }
      } while (release(first, 32, Waits::kForWarp));
    }
  } while (release(0, threads, Waits::kForBlock));
  return release(0, threads, Waits::kForever);
}

// Like the driver, this copies bytes: an argument of the wrong width or kind arrives as garbage.
template <class... Parameters, size_t... kIndex>
void call(void (*kernel)(Parameters...), void* const* arguments, std::index_sequence<kIndex...>) {
  static_assert(((sizeof(Parameters) == 8) && ...), "CuPy passes Python numbers as 8 bytes");
  kernel(*static_cast<Parameters*>(arguments[kIndex])...);
}

enum Outcome { kDone, kDivergentBarrier, kWrongArgumentCount };

template <class... Parameters>
Outcome launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, bool falling,
               void* const* arguments, unsigned count) {
  if (count != sizeof...(Parameters)) return kWrongArgumentCount;
  body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>{}); };
  fibers.reset(new Fiber[threads]);
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    if (!run_block(threads, falling)) return kDivergentBarrier;
  }
  return kDone;
}

}  // namespace emulation

static void __syncthreads() { emulation::wait(emulation::Waits::kForBlock); }
static void __syncwarp() { emulation::wait(emulation::Waits::kForWarp); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int apart) {
  emulation::Fiber& mine = emulation::fibers[threadIdx.x];
  const unsigned turn = mine.shuffles++ % 2;
  std::memcpy(mine.offers[turn], &value, sizeof value);
  __syncwarp();
  std::memcpy(&value, emulation::fibers[threadIdx.x ^ apart].offers[turn], sizeof value);
  return value;
}

static double rsqrt(double x) { return 1 / std::sqrt(x); }

static double __longlong_as_double(long long bits) {
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
