// The whole Newton-Schulz iteration for a matrix of up to SIZE x SIZE, in one warp and in the type REAL.
//
// Tiling: X and G lie in shared memory, padded with zeros. The lanes form a 4 x 8 grid, and each makes its
// own block of every product from 16-byte reads. Cost: 6 SIZE^3 flops a step; only the warp waits.

typedef REAL Real;
typedef Real Square[SIZE][SIZE];
constexpr int kRows = SIZE / 4, kColumns = SIZE / 8;
typedef Real Block[kRows][kColumns];

__constant__ const Real kSchedule[][3] = {SCHEDULE};
constexpr int kSteps = sizeof(kSchedule) / sizeof(kSchedule[0]);

// f(u, v) for each entry of a lane's block, with indices that the compiler knows.
template <class F>
__device__ __forceinline__ void each(F f) {
#pragma unroll
  for (int u = 0; u < kRows; u++) {
#pragma unroll
    for (int v = 0; v < kColumns; v++) f(u, v);
  }
}

// The block at (top, left) of A B, or of A^T B.
template <bool kTransposed>
__device__ __forceinline__ void multiply(const Square& a, const Square& b, int top, int left, Block& out) {
  each([&](int u, int v) { out[u][v] = 0; });
#pragma unroll 1
  for (int start = 0; start < SIZE; start += 4) {
#pragma unroll
    for (int t = start; t < start + 4; t++) {
      each([&](int u, int v) {
        out[u][v] += (kTransposed ? a[t][top + u] : a[top + u][t]) * b[t][left + v];
      });
    }
  }
}

__device__ __forceinline__ void publish(const Block& block, int top, int left, Square& out) {
  __syncwarp();  // all lanes have read the old matrix
  each([&](int u, int v) { out[top + u][left + v] = block[u][v]; });
  __syncwarp();
}

// Zero where 1 / x would overflow.
__device__ __forceinline__ Real reciprocal_or_zero(Real x) {
  return x < Real(sizeof(Real) == 8 ? 2.3e-308 : 1.2e-38) ? 0 : 1 / x;
}

extern "C" __global__ void __launch_bounds__(kWarp)
    polar_warp(const Real* m, Real* p, Index rows, Index columns) {
  alignas(16) __shared__ Square x, g;
  const int height = rows, width = columns, top = threadIdx.x / 8 * kRows, left = threadIdx.x % 8 * kColumns;
  const Index first = Index(blockIdx.x) * height * width;
  const auto inside = [&](int u, int v) { return top + u < height && left + v < width; };

  Block mine, product;
  Real peak = 0;
  each([&](int u, int v) {
    mine[u][v] = inside(u, v) ? m[first + (top + u) * width + left + v] : 0;
    peak = fmax(peak, fabs(mine[u][v]));
  });
  peak = reciprocal_or_zero(max_in_warp(peak));
  each([&](int u, int v) { mine[u][v] *= peak; });

  // A problem that needs no more steps is handed in as zero, and ends at once.
  for (int step = 0; step < (peak == 0 ? 0 : kSteps); step++) {
    const Real a = kSchedule[step][0], b = kSchedule[step][1], c = kSchedule[step][2];
    publish(mine, top, left, x);
    multiply<true>(x, x, top, left, mine);
    Real gain = 1;
    if (step == 0) {  // divide X by the root of |G|_F, which bounds its top singular value
      Real squares = 0;
      each([&](int u, int v) { squares += mine[u][v] * mine[u][v]; });
      const Real shrink = reciprocal_or_zero(sqrt(sum_in_warp(squares)));
      each([&](int u, int v) { mine[u][v] *= shrink; });
      gain = sqrt(shrink);
    }
    if (c != 0) {
      publish(mine, top, left, g);
      multiply<true>(g, g, top, left, product);
    }
    each([&](int u, int v) { mine[u][v] = b * mine[u][v] + (c != 0 ? c * product[u][v] : 0); });
    publish(mine, top, left, g);
    multiply<false>(x, g, top, left, product);
    each([&](int u, int v) { mine[u][v] = gain * (a * x[top + u][left + v] + product[u][v]); });
  }
  each([&](int u, int v) {
    if (inside(u, v)) p[first + (top + u) * width + left + v] = mine[u][v];
  });
}
