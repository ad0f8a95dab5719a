// Vectors of the width this build targets, through the GCC and Clang vector extensions.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace bures {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;

// Centring and scaling happen in float64, a Wide at a time.
using Wide = Vec<double>;
using HalfVec = VectorOf<float, kLanes<double>>::type;
constexpr Index kWide = kLanes<double>;

#if defined(__SANITIZE_ADDRESS__)
#define BURES_LAMBDA  // instrumenting every inlined copy takes minutes
#else
#define BURES_LAMBDA __attribute__((always_inline))
#endif
#define BURES_INLINE inline BURES_LAMBDA

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T>
BURES_INLINE Vec<T> load(const T* p) {
  Vec<T> v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class T>
BURES_INLINE void store(T* p, Vec<T> v) {
  std::memcpy(p, &v, sizeof v);
}

BURES_INLINE Wide load_wide(const double* p) { return load(p); }
BURES_INLINE Wide load_wide(const float* p) {
  // GCC 12 splits the generic conversion in halves.
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(p));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(p));
#else
  return Wide{p[0], p[1]};
#endif
}

BURES_INLINE void store_wide(double* p, Wide v) { store(p, v); }
BURES_INLINE void store_wide(float* p, Wide v) {
  const HalfVec narrow = __builtin_convertvector(v, HalfVec);
  std::memcpy(p, &narrow, sizeof narrow);
}

// The first `count` values, then zeros.
template <class T>
BURES_INLINE Wide load_wide(const T* p, Index count) {
  if (__builtin_constant_p(count) && count == kWide) return load_wide(p);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // the sanitizer cannot see into a masked access
  const __mmask8 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, p);
  return _mm512_maskz_cvtps_pd(0xff, _mm256_maskz_loadu_ps(mask, p));
#else
  if (count == kWide) return load_wide(p);
  Wide v = {};
  for (Index lane = 0; lane < count; lane++) v[lane] = p[lane];
  return v;
#endif
}

template <class T>
BURES_INLINE void store_wide(T* p, Wide v, Index count) {
  if (__builtin_constant_p(count) && count == kWide) return store_wide(p, v);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  const __mmask8 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 8) return _mm512_mask_storeu_pd(p, mask, v);
  _mm256_mask_storeu_ps(p, mask, _mm512_maskz_cvtpd_ps(0xff, v));
#else
  if (count == kWide) return store_wide(p, v);
  for (Index lane = 0; lane < count; lane++) p[lane] = static_cast<T>(v[lane]);
#endif
}

BURES_INLINE Wide broadcast(double x) { return x - Wide{}; }

// Each lane's own index, counting from j.
BURES_INLINE Wide indices_from(Index j) {
  constexpr double lanes[] = {0, 1, 2, 3, 4, 5, 6, 7};
  return load(lanes) + double(j);
}

BURES_INLINE Wide root_of(Wide v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_pd(0xff, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(v);
#else
  return Wide{__builtin_sqrt(v[0]), __builtin_sqrt(v[1])};
#endif
}

// Calls body(j, count) over [0, size); count is the constant kWide in all but the last call.
template <class Body>
BURES_INLINE void for_wides(Index size, Body body) {
  Index j = 0;
  for (; j + kWide <= size; j += kWide) body(j, std::integral_constant<Index, kWide>{});
  if (j < size) body(j, size - j);
}

// Calls body with `value`, which is from 1 to Most, as a constant.
template <int Most, class Body>
BURES_INLINE void with_constant(Index value, Body body) {
  if constexpr (Most > 1)
    if (value < Most) return with_constant<Most - 1>(value, body);
  body(std::integral_constant<int, Most>{});
}

// Lanes picked from a followed by b.
template <class V, int... Picks>
BURES_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Picks...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Picks...});
#endif
}

template <int Distance, size_t... Lane>
BURES_INLINE Wide swap_lanes(Wide v, std::index_sequence<Lane...>) {
  return shuffle<Wide, (Lane ^ Distance)...>(v, v);
}

// Every lane becomes the fold of all lanes.
template <int Distance = kWide / 2, class Fold>
BURES_INLINE Wide fold_lanes(Wide v, Fold fold) {
  v = fold(v, swap_lanes<Distance>(v, std::make_index_sequence<kWide>{}));
  if constexpr (Distance > 1) return fold_lanes<Distance / 2>(v, fold);
  return v;
}

BURES_INLINE Wide larger(Wide a, Wide b) { return a > b ? a : b; }
BURES_INLINE Wide max_lanes(Wide v) {
  return fold_lanes(v, [](Wide a, Wide b) { return larger(a, b); });
}
BURES_INLINE double sum_lanes(Wide v) {
  return fold_lanes(v, [](Wide a, Wide b) { return a + b; })[0];
}

// out[i] = sum_lanes(v[i]), with the shuffles shared.
BURES_INLINE void sum_lanes_of_four(const Wide (&v)[4], double* out) {
#if defined(__AVX512F__)
  auto pairs = [](Wide a, Wide b) {
    return shuffle<Wide, 0, 8, 2, 10, 4, 12, 6, 14>(a, b) + shuffle<Wide, 1, 9, 3, 11, 5, 13, 7, 15>(a, b);
  };
  const Wide a = pairs(v[0], v[1]), b = pairs(v[2], v[3]);
  const Wide halves = shuffle<Wide, 0, 1, 8, 9, 4, 5, 12, 13>(a, b) + shuffle<Wide, 2, 3, 10, 11, 6, 7, 14, 15>(a, b);
  const Wide sums = halves + shuffle<Wide, 4, 5, 6, 7, 0, 1, 2, 3>(halves, halves);
  std::memcpy(out, &sums, 4 * sizeof(double));
#else
  for (int i = 0; i < 4; i++) out[i] = sum_lanes(v[i]);
#endif
}

// The sum of term(j, count) over [0, size), in four chains so that the additions overlap. No chain is long: in
// data of few distinct values, its roundings would share a sign.
template <class Term>
BURES_INLINE double sum_wides(Index size, Term term) {
  Wide total = {};
  Index j = 0;
  while (j + 4 * kWide <= size) {
    Wide chains[4] = {};
    for (const Index end = std::min(size, j + 256 * kWide); j + 4 * kWide <= end; j += 4 * kWide)
      for (int c = 0; c < 4; c++) chains[c] += term(j + c * kWide, std::integral_constant<Index, kWide>{});
    total += (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }
  for_wides(size - j, [&](Index rest, auto count) { total += term(j + rest, count); });
  return sum_lanes(total);
}

template <class A, class B>
BURES_INLINE double dot(const A* a, const B* b, Index size) {
  return sum_wides(size, [&](Index j, auto count) { return load_wide(a + j, count) * load_wide(b + j, count); });
}

// The lanes of one half of a and b, alternating.
template <class T, int Half, size_t... Lane>
BURES_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::index_sequence<Lane...>) {
  constexpr int n = kLanes<T>;
  return shuffle<Vec<T>, (Lane / 2 + Lane % 2 * n + Half * n / 2)...>(a, b);
}

// Vectors that hold a matrix of `Height` rows, one after another, come to hold its transpose in the same way.
template <class T, int Height = kLanes<T>, int n>
BURES_INLINE void transpose_registers(Vec<T> (&rows)[n]) {
  constexpr auto lanes = std::make_index_sequence<kLanes<T>>{};
  Vec<T> next[n];
#pragma GCC unroll 4
  for (int round = 1; round < Height; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; i++) {
      next[2 * i] = interleave<T, 0>(rows[i], rows[i + n / 2], lanes);
      next[2 * i + 1] = interleave<T, 1>(rows[i], rows[i + n / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; i++) rows[i] = next[i];
  }
}

// Transposes a block of kLanes x kLanes. The blocks may be the same one.
template <class T>
BURES_INLINE void transpose_block(const T* from, Index from_stride, T* to, Index to_stride) {
  constexpr int n = kLanes<T>;
  Vec<T> rows[n];
#pragma GCC unroll 16
  for (int i = 0; i < n; i++) rows[i] = load(from + i * from_stride);
  transpose_registers<T>(rows);
#pragma GCC unroll 16
  for (int i = 0; i < n; i++) store(to + i * to_stride, rows[i]);
}

}  // namespace bures
