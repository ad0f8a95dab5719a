// Threads. A kernel is written for a Team, all of whose members run it together; one thread is a team too.
// Work is dealt by rank and never by timing, so a thread count fixes the order of every sum.
#pragma once
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

#if defined(_OPENMP)
#include <omp.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace bures {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `index` of [0, count) cut in `parts`, at multiples of `unit`.
inline Range part_of(Index count, Index index, Index parts, Index unit = 1) {
  if (parts == 1) return {0, count};
  const Index units = ceil_div(count, unit);
  return {std::min(count, units * index / parts * unit), std::min(count, units * (index + 1) / parts * unit)};
}

constexpr Index kSpinsBeforeYield = 2000;

// Lets a long call end early. Only the thread that made it asks the caller, and only now and then.
class Interruption {
 public:
  template <class Ask>
  explicit Interruption(Ask& ask) : ask_([](void* it) { return (*static_cast<Ask*>(it))(); }), asked_(&ask) {}

  bool happened() const { return happened_.load(std::memory_order_relaxed); }

  bool poll() {
    if (!happened() && std::this_thread::get_id() == caller_ && Clock::now() > next_) {
      happened_ = ask_(asked_);
      next_ = Clock::now() + kPause;
    }
    return happened();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPause{100};
  bool (*const ask_)(void*);
  void* const asked_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kPause;
  std::atomic<bool> happened_{false};
};

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};
struct Block {
  std::unique_ptr<char, Free> memory;
  size_t bytes = 0;
};

struct Team {
  struct Common {
    Interruption& interruption;
    std::atomic<bool> out_of_memory{false};
    std::mutex spare_lock{};
    std::vector<Block> spare{};  // large blocks that this call is done with; see scratch.h
    alignas(64) std::atomic<Index> arrivals{0};
    uint64_t slots[2] = {};  // beside the arrivals, so that they cross between cores together
  };
  int rank, size;
  Common* common;

  bool leads() const { return rank == 0; }
  Range share(Index count, Index unit = 1) const { return part_of(count, rank, size, unit); }
  // Who takes this piece, where pieces get smaller: they are dealt to and fro.
  int snake(Index piece) const { return std::min<int>(piece % (2 * size), 2 * size - 1 - piece % (2 * size)); }
  Team alone() const { return {0, 1, common}; }

  // OpenMP's barrier makes a system call each time, and on a busy machine spins through the time slice that
  // the late member needs.
  void barrier() const {
    if (size == 1) return;
    const Index everyone = round_up(common->arrivals.fetch_add(1, std::memory_order_acq_rel) + 1, size);
    for (Index spins = 0; common->arrivals.load(std::memory_order_acquire) < everyone; spins++) {
      if (spins > kSpinsBeforeYield) std::this_thread::yield();
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  // Two slots take turns, so that none is overwritten while a late member still reads it.
  template <class T>
  T from_leader(T value) const {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    if (size == 1) return value;
    uint64_t& slot = common->slots[common->arrivals.load(std::memory_order_relaxed) / size % 2];
    if (leads()) std::memcpy(&slot, &value, sizeof value);
    barrier();
    std::memcpy(&value, &slot, sizeof value);
    return value;
  }

  // Members may see this at different times, so they skip work on it but never a barrier.
  bool interrupted() const { return common->interruption.poll(); }
  // The same answer for all, who may then leave together.
  bool all_interrupted() const { return from_leader(leads() && interrupted()); }

  // A failure must not unwind past a barrier at which the other members will wait.
  template <class Body>
  void guarded(Body body) const {
    try {
      body();
    } catch (const std::bad_alloc&) {
      common->out_of_memory = true;
    }
  }

  // The number that body(team) gives. If `is_small`, the leader runs it alone while the others wait, and
  // the number is 0 if memory ran out.
  template <class Body>
  double narrowed(bool is_small, Body body) const {
    if (size == 1 || !is_small) return body(*this);
    double result = 0;
    if (leads()) guarded([&] { result = body(alone()); });
    return from_leader(result);
  }

  // body(team, side) for sides 0 and 1: on a thread each if `apart`, or else by everyone in turn.
  // False if memory ran out.
  template <class Body>
  bool both_sides(bool apart, Body body) const {
    for (int side = 0; side < 2; side++) {
      if (size == 1 || !apart)
        body(*this, side);
      else if (rank == side)
        guarded([&] { body(alone(), side); });
    }
    barrier();
    return from_leader(!common->out_of_memory);
  }
};

// Subnormal operands stall some processors a hundredfold. Wherever this is used, data has norm about 1.
class FlushSubnormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

// Below these operation counts, starting a thread and sharing one entry between threads cost more than they save.
constexpr double kWorkPerThread = 4e5, kWorkPerTeamMember = 2e6;
// Reading the clock costs nothing beside this many operations.
constexpr double kWorkPerPoll = 1e7;

// Runs kernel(team, entry) for every entry: a thread each where entries are many or small, else all together.
// `phases` is how many barriers one entry's `work` is spread over. Returns false if memory ran out.
template <class Kernel>
bool run_entries(Index entries, int threads, double work, double phases, Interruption& interruption, Kernel kernel) {
  Team::Common common{interruption};
  auto threads_for = [&](double share) { return static_cast<int>(std::clamp(share, 1.0, double(threads))); };
  const int apart = std::min<Index>(entries, threads_for(entries * work / kWorkPerThread));
  const int together = threads_for(work / phases / kWorkPerTeamMember);
  const bool cooperate = together > 1 && 1.25 * entries / together < ceil_div(entries, apart);
  const Index between_polls = 1 + static_cast<Index>(kWorkPerPoll / (work + 1e3));
  auto member = [&](const Team& team) {
    const Range mine = cooperate ? Range{0, entries} : team.share(entries);
    team.guarded([&] {
      const Team workers = cooperate ? team : team.alone();
      for (Index entry = mine.begin; entry < mine.end; entry++) {
        if ((entry - mine.begin + 1) % between_polls == 0 && workers.all_interrupted()) return;
        kernel(workers, entry);
      }
    });
  };
#if defined(_OPENMP)
  // One thread never enters OpenMP, whose pool does not survive a fork.
  if (const int size = cooperate ? together : apart; size > 1) {
    // All of torch's threads enter, even to idle: libgomp ends those that a smaller region leaves out.
#pragma omp parallel num_threads(threads)
    if (const int rank = omp_get_thread_num(); rank < size)
      member({rank, std::min(size, omp_get_num_threads()), &common});
    return !common.out_of_memory;
  }
#endif
  member({0, 1, &common});
  return !common.out_of_memory;
}

}  // namespace bures
