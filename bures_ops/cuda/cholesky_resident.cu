// The float64 pivoted Cholesky factor of a matrix of up to SIZE x SIZE, held in registers throughout.
//
// Tiling: one block of DOWN x ACROSS threads per matrix, which is one warp up to 32 x 32. Thread (y, x) holds
// the entries (y + DOWN u, x + ACROSS v). Every warp keeps its own copy of the remaining diagonal, so all
// agree on the next pivot without talking. Cost: per row, one barrier and SIZE^2 multiply-adds.

constexpr int kRows = SIZE / DOWN, kColumns = SIZE / ACROSS, kDiagonal = (SIZE + kWarp - 1) / kWarp;

// Matrices from number `entries` on go to the second pair of outputs.
extern "C" __global__ void __launch_bounds__(DOWN* ACROSS)
    cholesky_resident(const double* a, double* r, int* pivots, double* second_r, int* second_pivots,
                      Index entries, Index size, double own, double largest) {
  // Two rows in turn: a warp may write the next while another still reads this one.
  __shared__ double rows[2][SIZE];
  const int d = size, y = threadIdx.x / ACROSS, x = threadIdx.x % ACROSS, lane = threadIdx.x % kWarp;
  const Index matrix = blockIdx.x, entry = matrix % entries;
  a += matrix * d * d;
  r = (matrix < entries ? r : second_r) + entry * d * d;
  pivots = (matrix < entries ? pivots : second_pivots) + entry * d;

  double rest[kRows][kColumns];
#pragma unroll
  for (int u = 0; u < kRows; u++) {
#pragma unroll
    for (int v = 0; v < kColumns; v++) {
      const int i = y + DOWN * u, j = x + ACROSS * v;
      rest[u][v] = i < d && j < d ? a[i * d + j] : 0;
    }
  }
  double remaining[kDiagonal], floor[kDiagonal], peak = used();
#pragma unroll
  for (int w = 0; w < kDiagonal; w++) {
    const int j = lane + kWarp * w;
    remaining[w] = j < d ? a[j * d + j] : used();
    peak = fmax(peak, remaining[w]);
  }
  peak = fabs(max_in_warp(peak));
#pragma unroll
  for (int w = 0; w < kDiagonal; w++) floor[w] = own * fabs(remaining[w]) + largest * peak;

  unsigned taken = 0;  // bit v: this thread's column v has been a pivot
  int rank = 0;
  for (; rank < d; rank++) {
    Pivot best{0, -1};
#pragma unroll
    for (int w = 0; w < kDiagonal; w++) {
      best = better(best, candidate(remaining[w], floor[w], lane + kWarp * w));
    }
    best = best_in_warp(best);
    if (best.column < 0) break;

    double* row = rows[rank % 2];
    if (best.column % DOWN == y) {
      const double shrink = rsqrt(best.square), pivot = best.square * shrink;
#pragma unroll
      for (int v = 0; v < kColumns; v++) {
        const int j = x + ACROSS * v;
        double value = 0;  // picked by comparing: a run-time index would move `rest` out of the registers
#pragma unroll
        for (int u = 0; u < kRows; u++) value = y + DOWN * u == best.column ? rest[u][v] : value;
        value = j == best.column ? pivot : taken >> v & 1 ? 0 : clamped(value * shrink, pivot);
        row[j] = value;
        if (j < d) r[rank * d + j] = value;
      }
    }
    if (threadIdx.x == 0) pivots[rank] = best.column;
    if (best.column % ACROSS == x) taken |= 1u << best.column / ACROSS;
    __syncthreads();

#pragma unroll
    for (int w = 0; w < kDiagonal; w++) {
      const int j = lane + kWarp * w;
      if (j < d) remaining[w] = j == best.column ? used() : remaining[w] - row[j] * row[j];
    }
#pragma unroll
    for (int u = 0; u < kRows; u++) {
#pragma unroll
      for (int v = 0; v < kColumns; v++) rest[u][v] -= row[y + DOWN * u] * row[x + ACROSS * v];
    }
  }
  for (int i = rank * d + threadIdx.x; i < d * d; i += DOWN * ACROSS) r[i] = 0;
  for (int i = rank + threadIdx.x; i < d; i += DOWN * ACROSS) pivots[i] = -1;
}
