// Working memory: padded matrices from stacks that each thread keeps.
#pragma once
#include "team.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace bures {

// Rows of a register tile; see product.h.
constexpr Index kTileRows = kVectorBytes == 64 ? 8 : 4;
// Scratch matrices are padded with zeros to multiples of this, so that products have no edge cases.
template <class T>
constexpr Index kPad = std::max(kLanes<T>, kTileRows);

template <class T>
struct Matrix {
  T* data;
  Index rows, columns, stride;
  T* operator[](Index row) const { return data + row * stride; }
  Matrix block(Index row, Index column, Index height, Index width) const {
    return {data + row * stride + column, height, width, stride};
  }
  Matrix left(Index width) const { return {data, rows, round_up(width, kPad<T>), stride}; }  // in whole blocks
};

// Huge pages spare a fresh block most of its page faults and TLB misses. Gives the first of them, or null.
inline char* prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t page = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) / page * page, last = (address + bytes) / page * page;
  if (first < last && madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE) == 0)
    return reinterpret_cast<char*>(first);
#endif
  return nullptr;
}

// The same for working memory, of which a large call takes hundreds of pages. Where the system has to gather them, or a
// virtual machine's host has taken them back, they can double its time. So after a few slow ones, none are asked for.
inline void try_huge_pages(void* start, size_t bytes) {
  constexpr std::chrono::milliseconds kSlow{1};  // ten times what it takes to clear one
  static std::atomic<int> patience{3};
  volatile char* first = patience > 0 ? prefer_huge_pages(start, bytes) : nullptr;
  if (!first) return;
  const auto before = std::chrono::steady_clock::now();
  *first = 0;
  patience -= std::chrono::steady_clock::now() - before > kSlow;
}

// Allocations last until the Scratch ends. Every member of the team makes the same calls and gets the same memory.
class Scratch {
 public:
  explicit Scratch(const Team& team) : team_(team), stack_(thread_stack(team)), mark_(stack_.used) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    team_.barrier();
    stack_.used = mark_;
    for (Block& block : large_)
      if (kLargeBytes && block.bytes > kLargeBytes) {
        const std::lock_guard lock(team_.common->spare_lock);
        team_.common->spare.push_back(std::move(block));
      }
  }

  template <class T>
  T* array(Index count) {
    void* memory =
        team_.from_leader(team_.leads() ? take(round_up(std::max<Index>(count, 1) * sizeof(T), kLine)) : nullptr);
    if (!memory) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }

  // Uninitialised. A stride of an odd number of cache lines spreads a column over all cache sets.
  template <class T>
  Matrix<T> matrix(Index rows, Index columns) {
    rows = round_up(rows, kPad<T>), columns = round_up(columns, kPad<T>);
    const Index stride = (ceil_div(columns * sizeof(T), kLine) | 1) * kLine / sizeof(T);
    return {array<T>(rows * stride), rows, columns, stride};
  }

  // The same, but each member gets one of its own.
  template <class T>
  Matrix<T> matrix_each(Index rows, Index columns) {
    rows = round_up(rows, kPad<T>);
    const Matrix<T> all = matrix<T>(team_.size * rows, columns);
    return all.block(team_.rank * rows, 0, rows, all.columns);
  }

 private:
  static constexpr size_t kLine = 64;
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kLargeBytes = 0;  // every array gets its own guarded block
#else
  static constexpr size_t kLargeBytes = 4 << 20;
#endif
  // Kept between calls, which would otherwise fault their pages in. Only what has been used is resident.
  struct Stack {
    size_t capacity, used = 0;
    Block block{};
  };

  // What a thread uses alone lies apart from what teams share, so that it is never in another core's cache.
  static Stack& thread_stack(const Team& team) {
    thread_local Stack stacks[2] = {{kLargeBytes}, {4 * kLargeBytes}};
    return stacks[team.size > 1];
  }

  static Block allocate(size_t bytes) {
    void* memory = nullptr;
    if (posix_memalign(&memory, kLine, bytes) != 0) return {};
    return {decltype(Block::memory)(static_cast<char*>(memory)), bytes};
  }

  // Fresh pages cost as much as a pass of arithmetic, so a call uses its large blocks again. If none fits it frees
  // them all, which leaves its peak near what it would be without them.
  Block large_block(size_t bytes) {
    const std::lock_guard lock(team_.common->spare_lock);
    std::vector<Block>& spare = team_.common->spare;
    const auto fitting = std::find_if(spare.begin(), spare.end(), [&](const Block& block) {
      return block.memory && block.bytes >= bytes && block.bytes <= 2 * bytes;
    });
    if (fitting != spare.end()) return std::move(*fitting);
    if (bytes > kLargeBytes) spare.clear();
    Block block = allocate(bytes);
    if (block.memory) try_huge_pages(block.memory.get(), bytes);
    return block;
  }

  void* take(size_t bytes) {
    if (stack_.used + bytes > stack_.capacity) return large_.emplace_back(large_block(bytes)).memory.get();
    if (!stack_.block.memory && !(stack_.block = allocate(stack_.capacity)).memory) return nullptr;
    return stack_.block.memory.get() + std::exchange(stack_.used, stack_.used + bytes);
  }

  const Team team_;
  Stack& stack_;
  const size_t mark_;
  std::vector<Block> large_;
};

}  // namespace bures
