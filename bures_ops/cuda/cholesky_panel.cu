// Rows `start` to `stop` of a float64 pivoted Cholesky factor of any size. kernels/factor/panels.py holds the method
// and the meaning of the arguments.
//
// Tiling: one block of THREADS threads per matrix. A thread owns every THREADS-th column, and reads the
// panel's earlier rows back through the cache. Cost: per row, one barrier and (row - start) d multiply-adds.

constexpr int kWarps = THREADS / kWarp;

// The best of all threads' pivots. The barrier in it also publishes the row just written.
__device__ __forceinline__ Pivot best_in_block(Pivot mine, Pivot* board) {
  const int lane = threadIdx.x % kWarp;
  mine = best_in_warp(mine);
  if (lane == 0) board[threadIdx.x / kWarp] = mine;
  __syncthreads();
  return best_in_warp(board[lane % kWarps]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    cholesky_panel(const double* a, double* state, double* r, int* pivots, double* second_r,
                   int* second_pivots, Index entries, Index d, Index start, Index stop, double own,
                   double largest) {
  // Two boards in turn: a warp may write the next while another still reads this one.
  __shared__ Pivot boards[2][kWarps];
  const Index matrix = blockIdx.x, entry = matrix % entries;
  a += matrix * d * d;
  r = (matrix < entries ? r : second_r) + entry * d * d;
  pivots = (matrix < entries ? pivots : second_pivots) + entry * d;
  double *remaining = state + matrix * 2 * d, *floor = remaining + d;

  if (start == 0) {
    double peak = used();
    for (Index j = threadIdx.x % kWarp; j < d; j += kWarp) peak = fmax(peak, a[j * d + j]);
    peak = fabs(max_in_warp(peak));
    for (Index j = threadIdx.x; j < d; j += THREADS) {
      remaining[j] = a[j * d + j];
      floor[j] = own * fabs(remaining[j]) + largest * peak;
    }
  }
  Pivot mine{0, -1};
  for (int j = threadIdx.x; j < d; j += THREADS) mine = better(mine, candidate(remaining[j], floor[j], j));

  for (Index i = start; i < stop; i++) {
    const Pivot best = best_in_block(mine, boards[i % 2]);
    if (threadIdx.x == 0) pivots[i] = best.column;
    const double pivot = sqrt(best.square);
    mine = Pivot{0, -1};
    for (int j = threadIdx.x; j < d; j += THREADS) {
      double value = 0;
      if (best.column >= 0 && remaining[j] != used()) {
        value = a[best.column * d + j];
#pragma unroll 8
        for (Index above = start; above < i; above++) value -= r[above * d + best.column] * r[above * d + j];
        value = j == best.column ? pivot : clamped(value / pivot, pivot);
        remaining[j] = j == best.column ? used() : remaining[j] - value * value;
        mine = better(mine, candidate(remaining[j], floor[j], j));
      }
      r[i * d + j] = value;
    }
  }
}
