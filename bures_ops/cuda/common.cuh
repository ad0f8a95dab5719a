// Put in front of every kernel. NVRTC has no standard headers, so nothing here includes one.

// The launcher passes every integer as 64 bits and every float as a double.
typedef long long Index;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// A pivot for the Cholesky factor. No candidate is {0, -1}.
struct Pivot {
  double square;
  int column;
};

// The larger one; of equals, the one further left.
__device__ __forceinline__ Pivot better(Pivot a, Pivot b) {
  return b.square > a.square || (b.square == a.square && b.column < a.column) ? b : a;
}

__device__ __forceinline__ Pivot candidate(double remaining, double floor, int column) {
  return remaining > floor ? Pivot{remaining, column} : Pivot{0, -1};
}

// Every lane gets the result of these three.
__device__ __forceinline__ Pivot best_in_warp(Pivot mine) {
#pragma unroll
  for (int apart = kWarp / 2; apart > 0; apart /= 2) {
    const double square = __shfl_xor_sync(kAllLanes, mine.square, apart);
    mine = better(mine, Pivot{square, __shfl_xor_sync(kAllLanes, mine.column, apart)});
  }
  return mine;
}

template <class T>
__device__ __forceinline__ T max_in_warp(T mine) {
#pragma unroll
  for (int apart = kWarp / 2; apart > 0; apart /= 2) {
    mine = fmax(mine, __shfl_xor_sync(kAllLanes, mine, apart));
  }
  return mine;
}

template <class T>
__device__ __forceinline__ T sum_in_warp(T mine) {
#pragma unroll
  for (int apart = kWarp / 2; apart > 0; apart /= 2) mine += __shfl_xor_sync(kAllLanes, mine, apart);
  return mine;
}

// The remaining diagonal of a column that has been a pivot.
__device__ __forceinline__ double used() { return -__longlong_as_double(0x7ff0000000000000LL); }

// No true entry of R exceeds its row's pivot. The clamp keeps noise and bad input from growing.
__device__ __forceinline__ double clamped(double entry, double pivot) {
  return fmin(fmax(entry, -pivot), pivot);
}
