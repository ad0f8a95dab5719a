// Tiny matrices, one to a vector lane, in float64. No lane's result depends on another's.
// A size is a compile-time constant for 2 x 2 and 3 x 3, and otherwise a plain int.
#pragma once
#include "job.h"

namespace bures {

constexpr int kLargestInLanes = 8;

template <class Size>
constexpr int kRoom = Size::value;
template <>
constexpr int kRoom<int> = kLargestInLanes;

template <class Body>
BURES_INLINE void with_size(Index d, Body body) {
  if (d == 2) return body(std::integral_constant<int, 2>{});
  if (d == 3) return body(std::integral_constant<int, 3>{});
  body(std::clamp<int>(d, 1, kLargestInLanes));
}

using Mask = decltype(Wide{} < Wide{});

BURES_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi64_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_pd(__m256d(mask));
#else
  return mask[0] | mask[1];
#endif
}

BURES_INLINE Wide smaller(Wide a, Wide b) { return a < b ? a : b; }

template <class Count, class Term>
BURES_INLINE Wide sum_to(Count count, Term term) {
  Wide sum = term(0);
  for (int k = 1; k < count; k++) sum += term(k);
  return sum;
}

// Which entries of a tensor the lanes hold. Spare lanes repeat the last one.
struct Group {
  Index first;
  int count;
  const Index* scattered = nullptr;  // each lane's entry, unless they follow one another

  BURES_INLINE Index entry(Index lane) const {
    return scattered ? scattered[lane] : first + std::min<Index>(lane, count - 1);
  }

  // Whether the entries have four elements and fill four whole vectors.
  template <class Count>
  BURES_INLINE bool is_packed(Count size) const {
    return size == 4 && count == kWide && !scattered;
  }

  // Element e of each lane's entry becomes to[e].
  template <class Count>
  BURES_INLINE void read(const Tensor& from, Count size, Wide* to) const {
    from.visit([&](const auto* data) __attribute__((always_inline)) {
      if (is_packed(size)) {
        Wide block[4];
        for (int i = 0; i < 4; i++) block[i] = load_wide(data + first * 4 + i * kWide);
        transpose_registers<double, kWide>(block);
        for (int i = 0; i < 4; i++) to[i] = block[i];
        return;
      }
      for_wides(size, [&](Index e, auto n) __attribute__((always_inline)) {
        Wide block[kWide];
#pragma GCC unroll 8
        for (Index lane = 0; lane < kWide; lane++) block[lane] = load_wide(data + entry(lane) * size + e, n);
        transpose_registers<double>(block);
#pragma GCC unroll 8
        for (Index i = 0; i < kWide; i++)
          if (i < n) to[e + i] = block[i];
      });
    });
  }

  // The other way. With `Adds`, onto what is there.
  template <bool Adds = false, class Count>
  BURES_INLINE void write(const Wide* from, Count size, const Tensor& to) const {
    to.visit([&](auto* data) __attribute__((always_inline)) {
      if (!Adds && is_packed(size)) {
        Wide block[4] = {from[0], from[1], from[2], from[3]};
        transpose_registers<double, 4>(block);
        for (int i = 0; i < 4; i++) store_wide(data + first * 4 + i * kWide, block[i]);
        return;
      }
      for_wides(size, [&](Index e, auto n) __attribute__((always_inline)) {
        Wide block[kWide];
#pragma GCC unroll 8
        for (Index i = 0; i < kWide; i++) block[i] = i < n ? from[e + i] : Wide{};
        transpose_registers<double>(block);
#pragma GCC unroll 8
        for (Index lane = 0; lane < kWide; lane++) {
          auto* place = data + entry(lane) * size + e;
          if (lane < count) store_wide(place, Adds ? block[lane] + load_wide(place, n) : block[lane], n);
        }
      });
    });
  }

  // One number for each of consecutive entries.
  BURES_INLINE Wide read(const Tensor& from) const {
    Wide values;
    from.visit([&](const auto* data) { values = load_wide(data + first, count); });
    return values;
  }
  BURES_INLINE void write(Wide values, const Tensor& to) const {
    to.visit([&](auto* data) { store_wide(data + first, values, count); });
  }
};

template <class Size>
struct Square {
  Size d;
  Wide elements[kRoom<Size> * kRoom<Size>];

  explicit Square(Size size) : d(size) {}
  BURES_INLINE Wide* operator[](int row) { return elements + row * d; }
  BURES_INLINE const Wide* operator[](int row) const { return elements + row * d; }
  BURES_INLINE void take(Mask where, const Square& other) {
    for (int e = 0; e < d * d; e++) elements[e] = where ? other.elements[e] : elements[e];
  }
  BURES_INLINE void exchange(Mask where, Square& other) {
    const Square before = *this;
    take(where, other), other.take(where, before);
  }
  BURES_INLINE Wide dot_rows(int i, int j) const {
    return sum_to(d, [&](int k) { return (*this)[i][k] * (*this)[j][k]; });
  }
};

// The sum of weights[k] x_k x_k^T over the rows of X.
template <class Size>
BURES_INLINE void weigh_rows(const Square<Size>& x, const Wide* weights, Square<Size>& out) {
  for (int i = 0; i < x.d; i++)
    for (int j = 0; j <= i; j++)
      out[i][j] = out[j][i] = sum_to(x.d, [&](int k) { return x[k][i] * weights[k] * x[k][j]; });
}

// Makes A symmetric. True where it nearly was, and its size is such that no product here leaves float64's range.
template <class Size>
BURES_INLINE Mask symmetrize(Square<Size>& a, double limit) {
  Wide skew = {}, squares = sum_to(a.d, [&](int i) { return a[i][i] * a[i][i]; });
  for (int i = 0; i < a.d; i++)
    for (int j = 0; j < i; j++) {
      const Wide gap = (a[i][j] - a[j][i]) * 0.5;
      a[i][j] = a[j][i] += gap;
      skew += 2 * gap * gap, squares += 2 * a[i][j] * a[i][j];
    }
  return (skew <= limit * limit * squares) & (squares > 1e-100) & (squares < 1e120);
}

// A triangular R with R^T R = A less `margin` of its diagonal. True where there is one.
template <class Size>
BURES_INLINE Mask cholesky(const Square<Size>& a, double margin, Square<Size>& r) {
  Mask is_definite = Wide{} == 0;
  for (int i = 0; i < a.d; i++) {
    Wide inverse = {};
    for (int j = 0; j < a.d; j++) {
      Wide rest = j == i ? a[i][i] * (1 - margin) : j > i ? a[i][j] : Wide{};
      for (int k = 0; k < i && j >= i; k++) rest -= r[k][i] * r[k][j];
      if (j == i) is_definite &= rest > 0, inverse = 1 / root_of(rest);
      r[i][j] = rest * inverse;
    }
  }
  return is_definite;
}

template <class Size>
BURES_INLINE Mask definite_factor(const Square<Size>& a, double margin, Square<Size>& r) {
  const Mask is_definite = cholesky(a, margin, r);
  cholesky(a, 0, r);
  return is_definite;
}

struct Shortfall {
  Wide left_out = {};               // the norm of A - R^T R
  Wide least_pivot = broadcast(1);  // as a share of its variance
};

// The pivoted factor of an A that is not definite, with zero rows past its rank. True where that rank is plain by
// the rules of linalg/factor.py. A becomes what the factor leaves out.
template <class Size>
BURES_INLINE Mask singular_factor(Square<Size>& a, const RankRule& rule, Square<Size>& r, Shortfall& found) {
  const Size d = a.d;
  auto norm = [&] { return root_of(sum_to(d, [&](int i) { return a.dot_rows(i, i); })); };
  const Wide whole = norm();
  Wide largest = {}, floors[kRoom<Size>], weights[kRoom<Size>];
  for (int j = 0; j < d; j++) largest = larger(a[j][j], largest);
  Mask has_dead = {};
  for (int j = 0; j < d; j++) {
    const Mask is_live = a[j][j] > rule.faintest * largest;
    has_dead |= ~is_live, floors[j] = a[j][j] * rule.level;
    weights[j] = is_live ? 1 / (a[j][j] + rule.lift * largest) : Wide{};
  }
  for (int i = 0; i < d; i++) {
    Wide best = {}, pivot = broadcast(1), place = broadcast(-1);
    for (int j = 0; j < d && i + 1 < d; j++) {
      const Mask wins = (a[j][j] > floors[j]) & (a[j][j] * weights[j] > best);
      best = wins ? a[j][j] * weights[j] : best, pivot = wins ? a[j][j] : pivot, place = wins ? broadcast(j) : place;
    }
    const Wide inverse = 1 / root_of(pivot);
    for (int j = 0; j < d; j++) r[i][j] = sum_to(d, [&](int k) { return place == k ? a[k][j] : Wide{}; }) * inverse;
    for (int j = 0; j < d; j++) {
      for (int k = 0; k < d; k++) a[j][k] -= r[i][j] * r[i][k];
      weights[j] = place == j ? Wide{} : weights[j];
    }
    found.least_pivot = best > 0 ? best : found.least_pivot;
    // Beside a dead variable the others may be definite, and only large pivots settle that.
    largest = (has_dead & (best > 0) & (best < rule.plain_pivot)) ? Wide{} : largest;
  }
  Mask is_plain = largest > 0;
  for (int j = 0; j < d; j++) is_plain &= ~has_dead | (weights[j] == 0);
  found.left_out = norm();
  return is_plain & (found.left_out <= rule.skew * whole);
}

// A dependent row shrinks with every sweep. Below this squared length it counts as zero, since a rotation made from
// subnormal products is not orthogonal.
constexpr double kNegligible = 1e-138;

// Rotates the rows of X until they are orthogonal (one-sided Jacobi), and those of any `twins` with them.
// `squares` gets their squared lengths. True where the rotations came to an end.
template <class Size, class... Twins>
BURES_INLINE Mask orthogonalize(Square<Size>& x, bool is_exact, Wide* squares, Twins&... twins) {
  const double tolerance = is_exact ? 2e-15 : 1e-10;
  for (int i = 0; i < kRoom<Size>; i++) squares[i] = i < x.d ? x.dot_rows(i, i) : Wide{};
  Mask moved = Wide{} == 0;
  for (int sweep = 0; sweep < 30 && any(moved); sweep++) {
    moved = Mask{};
    // Pairs with one sum share no row, so their long chains overlap.
    for (int sum = 1; sum < 2 * x.d - 2; sum++)
      for (int i = std::max(0, sum - x.d + 1), j = sum - i; i < j; i++, j--) {
        const Wide inner = x.dot_rows(i, j), gap = (squares[j] - squares[i]) * 0.5;
        const Mask turns = (inner * inner > tolerance * tolerance * squares[i] * squares[j]) &
                           (smaller(squares[i], squares[j]) > kNegligible);
        if (!any(turns)) continue;
        moved |= turns;
        const Wide side = larger(gap, -gap) + root_of(gap * gap + inner * inner),
                   inverse = 1 / root_of(side * side + inner * inner);
        const Wide cosine = turns ? side * inverse : broadcast(1),
                   sine = turns ? (gap < 0 ? -inner : inner) * inverse : Wide{};
        auto rotate = [&](Square<Size>& rows) __attribute__((always_inline)) {
          for (int k = 0; k < x.d; k++) {
            const Wide first = rows[i][k], second = rows[j][k];
            rows[i][k] = cosine * first - sine * second, rows[j][k] = sine * first + cosine * second;
          }
        };
        rotate(x), (rotate(twins), ...);
        squares[i] = x.dot_rows(i, i), squares[j] = x.dot_rows(j, j);
      }
  }
  for (int i = 0; i < x.d; i++) squares[i] = squares[i] <= kNegligible ? Wide{} : squares[i];
  return ~moved;
}

// A symmetric Z loses its block on the null space of R, in the lanes that have one. R is destroyed.
template <class Size>
BURES_INLINE void drop_null_block(Mask is_singular, Square<Size>& r, Square<Size>& z) {
  if (!any(is_singular)) return;
  const Size d = r.d;
  Square null(d), half(d);
  Wide weights[kRoom<Size>] = {};
  for (int i = 0; i < d; i++) {
    for (int pass = 0; pass < 2; pass++)
      for (int k = 0; k < i; k++) {
        const Wide along = r.dot_rows(i, k) * weights[k];
        for (int j = 0; j < d; j++) r[i][j] += along * r[k][j];
      }
    const Wide square = r.dot_rows(i, i);
    weights[i] = square > 0 ? -1 / square : Wide{};
  }
  weigh_rows(r, weights, null);
  for (int i = 0; i < d; i++) null[i][i] += 1;
  for (int i = 0; i < d; i++)
    for (int j = 0; j < d; j++) half[i][j] = sum_to(d, [&](int k) { return null[i][k] * z[k][j]; });
  for (int i = 0; i < d; i++)
    for (int j = 0; j <= i; j++) {
      const Wide block = sum_to(d, [&](int k) { return half[i][k] * null[k][j]; });
      z[i][j] = z[j][i] = is_singular ? z[i][j] - block : z[i][j];
    }
}

// The least and the largest of the squares. Zeros do not count in lanes that may have them.
struct Extremes {
  Wide least = broadcast(INFINITY), largest = {};

  BURES_INLINE Extremes(const Wide* squares, int count, Mask has_zeros = Mask{}) {
    for (int i = 0; i < count; i++) {
      least = (has_zeros & (squares[i] == 0)) ? least : smaller(least, squares[i]);
      largest = larger(largest, squares[i]);
    }
  }
  BURES_INLINE Mask are_within(double share) const { return least > share * largest; }
};

}  // namespace bures
