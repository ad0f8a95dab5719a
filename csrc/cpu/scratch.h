// Working memory: padded matrices from a per-thread stack.
#pragma once
#include <cstdlib>
#include <memory>
#include <vector>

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
};

// Huge pages spare a fresh block most of its page faults and TLB misses.
inline void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t page = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) / page * page, last = (address + bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Allocations last until the Scratch ends. Every member of the team makes the same calls and gets the same memory.
class Scratch {
 public:
  explicit Scratch(const Team& team) : team_(team), stack_(thread_stack()), mark_(stack_.used) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    team_.barrier();
    stack_.used = mark_;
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

 private:
  static constexpr size_t kLine = 64;
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kKeptBytes = 0;  // every array gets its own guarded block
#else
  static constexpr size_t kKeptBytes = 4 << 20;  // kept between calls: small calls would otherwise fault pages in
#endif
  struct Free {
    void operator()(char* memory) const { std::free(memory); }
  };
  using Block = std::unique_ptr<char, Free>;
  struct Stack {
    Block block;
    size_t used = 0;
  };

  static Stack& thread_stack() {
    thread_local Stack stack;
    return stack;
  }

  static Block allocate(size_t bytes) {
    void* memory = nullptr;
    return Block(posix_memalign(&memory, kLine, bytes) == 0 ? static_cast<char*>(memory) : nullptr);
  }

  void* take(size_t bytes) {
    if (stack_.used + bytes > kKeptBytes) {
      void* memory = large_.emplace_back(allocate(bytes)).get();
      if (memory) prefer_huge_pages(memory, bytes);
      return memory;
    }
    if (!stack_.block && !(stack_.block = allocate(kKeptBytes))) return nullptr;
    return stack_.block.get() + std::exchange(stack_.used, stack_.used + bytes);
  }

  const Team team_;
  Stack& stack_;
  const size_t mark_;
  std::vector<Block> large_;
};

}  // namespace bures
