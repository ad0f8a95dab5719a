// The operators on tiny problems, a lane each. They keep no state: backward works the factors out again.
// Each returns the lanes that it takes, and the others get NaN.
#pragma once
#include "lanes.h"

namespace bures {

BURES_INLINE Wide kept_or_nan(Mask is_taken, Wide value) { return is_taken ? value : broadcast(std::nan("")); }

// Of a 2 x 2 matrix whose diagonal is lowered to this share.
template <class Size>
BURES_INLINE Wide determinant(const Square<Size>& x, double kept = 1) {
  return x[0][0] * x[1][1] * (kept * kept) - x[0][1] * x[0][1];
}

// A matrix's least eigenvalue must be this share of its largest.
BURES_INLINE double least_share(const Job& job) { return std::max(job.root.least_rotated, job.root.definite_cut); }

// At 2 x 2 the root is (A + s I) / t, where s = sqrt(det A) is its determinant and t = sqrt(Tr A + 2 s) its trace.
// A becomes the result, or in backward G becomes the gradient.
template <bool Backward, class Size>
BURES_INLINE Mask closed_form_root(const Job& job, Mask is_taken, Square<Size>& a, Square<Size>& g) {
  const Wide trace = a[0][0] + a[1][1], det = determinant(a), s = root_of(det), t = root_of(trace + 2 * s);
  is_taken &= (a[0][0] > 0) & (determinant(a, 1 - job.rule.sure) > 0) & (det > least_share(job) * trace * trace);
  const Wide both = kept_or_nan(is_taken, 1 / (s * t)), over_t = both * s, over_s = both * t;
  // The root is N / t. Its inverse is the adjugate of N over s t.
  const Wide p = a[0][0] + s, q = a[0][1], r = a[1][1] + s, scale = job.root.inverse ? both : over_t;
  const Wide n[3] = {job.root.inverse ? r : p, job.root.inverse ? -q : q, job.root.inverse ? p : r};
  if constexpr (Backward) {
    const Wide corner = (g[0][1] + g[1][0]) * 0.5, along = g[0][0] * n[0] + 2 * corner * n[1] + g[1][1] * n[2];
    const Wide for_trace = along * over_t * over_t * -0.5;
    const Wide for_det =
        (g[0][0] + g[1][1] + 2 * for_trace - (job.root.inverse ? along * over_s : Wide{})) * over_s * 0.5;
    if (job.root.inverse) std::swap(g[0][0], g[1][1]);
    g[0][0] = (g[0][0] + for_trace + for_det * a[1][1]) * scale;
    g[1][1] = (g[1][1] + for_trace + for_det * a[0][0]) * scale;
    g[0][1] = g[1][0] = ((job.root.inverse ? -corner : corner) - for_det * q) * scale;
  } else {
    a[0][0] = n[0] * scale, a[0][1] = a[1][0] = n[1] * scale, a[1][1] = n[2] * scale;
  }
  return is_taken;
}

// The same by rotations, at any size and rank. With A = R^T R, orthogonal rows of R are the eigenvectors, each as
// long as its eigenvalue's root.
template <bool Backward, class Size>
BURES_INLINE Mask rotated_root(const Job& job, Mask is_taken, Square<Size>& a, Square<Size>& g) {
  const Size d = a.d;
  Square r(d), half(d);
  Wide squares[kRoom<Size>], inverses[kRoom<Size>], weights[kRoom<Size>];
  const Mask is_singular = is_taken & ~definite_factor(a, job.rule.sure, r);
  Shortfall shortfall;
  if (any(is_singular)) {
    // Between the two margins it takes a count of eigenvalues to tell a ridge from noise.
    if (job.rule.sure > job.rule.margin) is_taken &= ~is_singular | ~cholesky(a, job.rule.margin, half);
    if (job.only_definite) is_taken &= ~is_singular;
    is_taken &= ~is_singular | singular_factor(a, job.rule, half, shortfall);
    r.take(is_singular, half);
  }
  is_taken &= orthogonalize(r, job.is_double, squares);
  const Extremes range(squares, d, is_singular);
  is_taken &= range.are_within(least_share(job));
  if (job.root.inverse) is_taken &= ~is_singular | job.root.inverts(range.least, range.largest, shortfall.left_out);
  for (int i = 0; i < d; i++) inverses[i] = kept_or_nan(is_taken, squares[i] > 0 ? 1 / root_of(squares[i]) : Wide{});
  if constexpr (!Backward) {
    for (int i = 0; i < d; i++) weights[i] = job.root.inverse ? inverses[i] * inverses[i] * inverses[i] : inverses[i];
    weigh_rows(r, weights, a);
    return is_taken;
  }
  // The table in linalg/roots.py, between two changes of basis. Its range-null part is added to whole rows, and so
  // is taken off the range-range part.
  for (int i = 0; i < d; i++)
    weights[i] = is_singular ? inverses[i] * (job.root.inverse ? inverses[i] * inverses[i] : broadcast(1)) : Wide{};
  for (int i = 0; i < d; i++)
    for (int j = 0; j < d; j++) half[i][j] = sum_to(d, [&](int k) { return r[i][k] * (g[k][j] + g[j][k]); });
  for (int i = 0; i < d; i++)
    for (int j = 0; j <= i; j++) {
      const Wide both = inverses[i] * inverses[j], sum = squares[i] * inverses[i] + squares[j] * inverses[j];
      const Wide slope = sum == 0 ? Wide{} : 1 / sum;
      const Wide entry = sum_to(d, [&](int k) { return half[i][k] * r[j][k]; }) * both;
      g[i][j] = g[j][i] = entry * ((job.root.inverse ? -slope * both : slope) - weights[i] - weights[j]) * both;
    }
  for (int i = 0; i < d; i++) {
    const Wide across = 2 * weights[i] * inverses[i] * inverses[i];
    for (int j = 0; j < d; j++) half[i][j] = across * half[i][j] + sum_to(d, [&](int k) { return g[i][k] * r[k][j]; });
  }
  for (int i = 0; i < d; i++)
    for (int j = 0; j <= i; j++)
      g[i][j] = g[j][i] = sum_to(d, [&](int k) { return r[k][i] * half[k][j] + r[k][j] * half[k][i]; }) * 0.25;
  return is_taken;
}

template <bool Backward, class Size>
BURES_INLINE Mask read_for_root(const Job& job, const Operands& operands, const Group& group, Square<Size>& a,
                                Square<Size>& g) {
  group.read(operands.inputs[0], a.d * a.d, a.elements);
  if constexpr (Backward) group.read(operands.result, a.d * a.d, g.elements);
  return symmetrize(a, job.rule.skew);
}

// For the lanes that the closed form left. It is rare, so it starts afresh and stays out of the loop.
template <bool Backward, class Size>
__attribute__((noinline)) Mask rotate_the_rest(const Job& job, const Operands& operands, Group group, Size d, Mask rest,
                                               Square<Size>& out) {
  Square a(d), g(d);
  const Mask is_taken = rotated_root<Backward>(job, read_for_root<Backward>(job, operands, group, a, g), a, g);
  out.take(rest, Backward ? g : a);
  return is_taken;
}

template <bool Backward, class Size>
BURES_INLINE Mask tiny_root(const Job& job, const Operands& operands, const Group& group, Size d) {
  Square a(d), g(d);
  Mask is_taken = read_for_root<Backward>(job, operands, group, a, g);
  if constexpr (kRoom<Size> == 2) {
    is_taken = closed_form_root<Backward>(job, is_taken, a, g);
    if (any(~is_taken)) is_taken |= rotate_the_rest<Backward>(job, operands, group, d, ~is_taken, Backward ? g : a);
  } else {
    is_taken = rotated_root<Backward>(job, is_taken, a, g);
  }
  group.write((Backward ? g : a).elements, d * d, Backward ? operands.gradients[0] : operands.result);
  return is_taken;
}

// At 2 x 2, the product of M's singular values is a determinant and the sum of their squares a trace.
template <bool Backward, class Size>
BURES_INLINE void closed_form(const Job& job, Square<Size>& a, Square<Size>& b, Wide& value) {
  const Wide product = root_of(determinant(a) * determinant(b)), traces = a[0][0] + a[1][1] + b[0][0] + b[1][1];
  const Wide nuclear = root_of(a[0][0] * b[0][0] + 2 * (a[0][1] * b[0][1] + product) + a[1][1] * b[1][1]);
  auto slope = [&](const Square<Size>& own, const Square<Size>& other) __attribute__((always_inline)) {
    const Wide inverse = 1 / nuclear, ratio = product / determinant(own);
    Square z(own.d);
    z[0][0] = job.identity() - (other[0][0] + ratio * own[1][1]) * inverse;
    z[1][1] = job.identity() - (other[1][1] + ratio * own[0][0]) * inverse;
    z[0][1] = z[1][0] = (ratio * own[0][1] - other[0][1]) * inverse;
    return z;
  };
  value = traces - 2 * nuclear;
  if constexpr (Backward) {
    const Square for_a = slope(a, b);
    b = slope(b, a), a = for_a;
  } else if (const Mask is_near = value < job.aim.residual_below * traces; any(is_near)) {
    const Square z = slope(a, b);
    const Wide residual = a[0][0] * z.dot_rows(0, 0) + 2 * a[0][1] * z.dot_rows(0, 1) + a[1][1] * z.dot_rows(1, 1);
    const Mask agrees = larger(residual - value, value - residual) < job.aim.residual_error * traces;
    value = larger(is_near & agrees ? residual : value, Wide{});
  }
}

// Turning Rb makes the rows of M = Rb Ra^T orthogonal, and their directions turn Ra. The distance is the gap between
// the two turned factors, and each side's transport map weighs the other's rows by the singular values.
// With `Singular`, Rb has no more rows than Ra, and what M's rows do not reach of Ra adds to the distance.
template <bool Backward, bool Singular, class Size>
BURES_INLINE Mask meet_factors(const Job& job, const Square<Size>& ra, Square<Size>& rb, Square<Size>& for_a,
                               Square<Size>& for_b, Wide* squares, Wide& value) {
  const Size d = ra.d;
  Square m(d), turned(d);
  Wide inverses[kRoom<Size>];
  for (int i = 0; i < d; i++)
    for (int j = 0; j < d; j++) m[i][j] = sum_to(d, [&](int k) { return rb[i][k] * ra[j][k]; });
  // A gradient divides by the short rows, and so magnifies what they keep of the long ones.
  Mask is_taken = orthogonalize(m, job.is_double || Backward, squares, rb);
  is_taken &= Extremes(squares, d, Singular ? ~Mask{} : Mask{}).are_within(job.aim.rotated_span);
  value = Wide{};
  for (int i = 0; i < d; i++) {
    inverses[i] = 1 / root_of(squares[i]);
    if constexpr (Singular) inverses[i] = squares[i] > 0 ? inverses[i] : Wide{};
    for (int j = 0; j < d; j++) turned[i][j] = sum_to(d, [&](int k) { return m[i][k] * ra[k][j]; }) * inverses[i];
    value += sum_to(d, [&](int j) { return (turned[i][j] - rb[i][j]) * (turned[i][j] - rb[i][j]); });
  }
  for (int i = 0; i < d && Singular; i++)
    for (int j = 0; j < d; j++) {
      const Wide rest = ra[i][j] - sum_to(d, [&](int k) { return m[k][i] * inverses[k] * turned[k][j]; });
      value += rest * rest;
    }
  if constexpr (Backward) {
    for (int i = 0; i < d; i++) inverses[i] = -inverses[i];
    weigh_rows(rb, inverses, for_a), weigh_rows(turned, inverses, for_b);
    for (int i = 0; i < d; i++) for_a[i][i] += job.identity(), for_b[i][i] += job.identity();
  }
  return is_taken;
}

// One side of a pair, at any rank.
template <class Size>
struct RankedSide {
  Square<Size> r;
  Mask is_singular, is_plain = ~Mask{};
  Wide rank = {}, trace = {};
  Shortfall shortfall;

  BURES_INLINE RankedSide(const RankRule& rule, Square<Size> a)
      : r(a.d), is_singular(~definite_factor(a, rule.margin, r)) {
    Wide variances[kRoom<Size>] = {};
    for (int j = 0; j < a.d; j++) trace += variances[j] = a[j][j];
    if (any(is_singular)) {
      Square pivoted(a.d);
      const Mask is_even = Extremes(variances, a.d, is_singular).are_within(rule.least_variance);
      is_plain = is_even & singular_factor(a, rule, pivoted, shortfall);
      is_plain = ~is_singular | (is_plain & (shortfall.left_out <= rule.level * trace));
      r.take(is_singular, pivoted);
    }
    for (int i = 0; i < a.d; i++) rank += r.dot_rows(i, i) > 0 ? broadcast(1) : Wide{};
  }
};

// Pairs with a singular side. They stay out of the loop over definite ones.
template <bool Backward, class Size>
__attribute__((noinline)) Mask singular_pairs(const Job& job, Square<Size>& a, Square<Size>& b, Wide& value) {
  RankedSide first(job.rule, a), second(job.rule, b);
  const Mask is_swapped = second.rank > first.rank;
  Square ra = first.r, rb = second.r;
  Wide squares[kRoom<Size>];
  ra.exchange(is_swapped, rb);
  Mask is_taken = first.is_plain & second.is_plain & meet_factors<Backward, true>(job, ra, rb, a, b, squares, value);
  if (job.gives_maps) {
    // As `keeps_rank` in direct_covariances.h.
    const Wide tilt = 1 / root_of(first.shortfall.least_pivot) + 1 / root_of(second.shortfall.least_pivot);
    const Wide noise = job.rule.range_noise * tilt * root_of(first.trace * second.trace);
    const Wide count = sum_to(a.d, [&](int i) { return squares[i] > noise * noise ? broadcast(1) : Wide{}; });
    is_taken &= ~(first.is_singular & second.is_singular) | (count == smaller(first.rank, second.rank));
  }
  if constexpr (Backward) {
    // Between perpendicular ranges all of M is rounding, which its own span does not show.
    is_taken &= Extremes(squares, a.d, ~Mask{}).least > job.aim.rotated_span * first.trace * second.trace;
    a.exchange(is_swapped, b);
    drop_null_block(first.is_singular, first.r, a), drop_null_block(second.is_singular, second.r, b);
  }
  return is_taken;
}

// The distance between two matrices. In backward each of them becomes its own gradient.
template <bool Backward, class Size>
BURES_INLINE Mask tiny_distance(const Job& job, Square<Size>& a, Square<Size>& b, Wide& value) {
  Mask is_taken = symmetrize(a, job.rule.skew) & symmetrize(b, job.rule.skew), are_equal = is_taken;
  for (int i = 0; i < a.d; i++)
    for (int j = 0; j <= i; j++) are_equal &= a[i][j] == b[i][j];
  Square ra(a.d), rb(a.d);
  auto is_definite = [&](const Square<Size>& x, Square<Size>& r) __attribute__((always_inline)) {
    if constexpr (kRoom<Size> == 2)
      return (smaller(x[0][0], x[1][1]) > job.rule.faintest * larger(x[0][0], x[1][1])) &
             (determinant(x, 1 - job.rule.margin) > 0);
    return definite_factor(x, job.rule.margin, r);
  };
  auto meet_definite = [&]() __attribute__((always_inline)) {
    Wide squares[kRoom<Size>];
    if constexpr (kRoom<Size> == 2) return closed_form<Backward>(job, a, b, value), ~Mask{};
    return meet_factors<Backward, false>(job, ra, rb, a, b, squares, value);
  };
  const Mask are_definite = is_definite(a, ra) & is_definite(b, rb), rest = is_taken & ~are_definite;
  const bool has_rest = any(rest) && job.rule.least_variance < 1;
  Square first(a.d), second(a.d);
  if (has_rest) first = a, second = b;
  is_taken &= are_definite;
  value = Wide{};
  if (any(is_taken)) is_taken &= meet_definite();
  if (has_rest) {
    Wide other;
    is_taken |= rest & singular_pairs<Backward>(job, first, second, other);
    a.take(rest, first), b.take(rest, second), value = rest ? other : value;
  }
  value = kept_or_nan(is_taken, are_equal ? Wide{} : value);
  return is_taken;
}

// `first` and `second` say where the pairs' matrices are. A gradient that is shared between pairs is added up.
template <bool Backward, class Size>
BURES_INLINE Mask tiny_covariances(const Job& job, const Operands& operands, const Group& pairs, const Group& first,
                                   const Group& second, Size d) {
  Square a(d), b(d);
  Wide value;
  first.read(operands.inputs[0], d * d, a.elements), second.read(operands.inputs[1], d * d, b.elements);
  const Mask is_taken = tiny_distance<Backward>(job, a, b, value);
  if constexpr (!Backward) return pairs.write(value, operands.result), is_taken;
  const Wide upstream = kept_or_nan(is_taken, pairs.read(operands.result));
  auto write = [&](const Group& group, Square<Size>& z, const Tensor& out) __attribute__((always_inline)) {
    if (!out.data) return;
    for (int e = 0; e < d * d; e++) z.elements[e] *= upstream;
    job.broadcasts ? group.write<true>(z.elements, d * d, out) : group.write(z.elements, d * d, out);
  };
  write(first, a, operands.gradients[0]), write(second, b, operands.gradients[1]);
  return is_taken;
}

// One side of a distance between batches, prepared as in batch.h.
template <class Size>
class TinyBatch {
 public:
  Square<Size> covariance;
  Wide first[kRoom<Size>], offset[kRoom<Size>];  // they add up to the mean

  // `memory` is room for (d + 1) n vectors.
  BURES_INLINE TinyBatch(const Job& job, int side, const Tensor& values, const Group& group, Size d, Wide* memory)
      : covariance(d),
        job_(job),
        n_(job.height(side)),
        weight_(job.rows.weights[side]),
        rows_(memory),
        scales_(memory + n_ * d) {
    group.read(values, n_ * d, rows_);
    for (int j = 0; j < d; j++) {
      const Wide sum = sum_to(n_, [&](int i) { return rows_[i * d + j] - rows_[j]; });
      first[j] = job.rows.center ? rows_[j] : Wide{}, offset[j] = job.rows.center ? sum / double(n_) : Wide{};
    }
    std::fill_n(covariance.elements, d * d, Wide{});
    for (Index i = 0; i < n_; i++) {
      Wide* row = rows_ + i * d;
      for (int j = 0; j < d; j++) row[j] = (row[j] - first[j]) - offset[j];
      if (job.rows.eps != 0) {
        const Wide squares = sum_to(d, [&](int j) { return row[j] * row[j]; });
        const Wide scale = 1 / larger(root_of(squares), broadcast(job.rows.eps));
        Mask is_zero = Wide{} == 0;
        for (int j = 0; j < d; j++) is_zero &= row[j] == 0;
        scales_[i] = is_zero ? Wide{} : kept_or_nan((squares > 1e-280) & (squares < 1e280), scale);
        for (int j = 0; j < d; j++) row[j] *= scales_[i];
      }
      for (int j = 0; j < d; j++)
        for (int k = 0; k <= j; k++) covariance[j][k] += row[j] * row[k];
    }
    for (int j = 0; j < d; j++)
      for (int k = 0; k <= j; k++) covariance[k][j] = covariance[j][k] *= weight_;
  }

  BURES_INLINE Wide mean_less(const TinyBatch& other, int j) const {
    return (first[j] - other.first[j]) + (offset[j] - other.offset[j]);
  }

  // By now `covariance` holds its own gradient.
  BURES_INLINE void pull_back(Wide upstream, const TinyBatch& other, const Group& group, const Tensor& out) {
    const Size d = covariance.d;
    Wide sums[kRoom<Size>] = {}, g[kRoom<Size>];
    for (Index i = 0; i < n_; i++) {
      Wide* row = rows_ + i * d;
      for (int j = 0; j < d; j++)
        g[j] = sum_to(d, [&](int k) { return covariance[j][k] * row[k]; }) * (2 * weight_ * upstream);
      if (job_.rows.eps != 0) {
        const Wide radial = scales_[i] < 1 / job_.rows.eps ? sum_to(d, [&](int j) { return g[j] * row[j]; }) : Wide{};
        for (int j = 0; j < d; j++) g[j] = (g[j] - radial * row[j]) * scales_[i];
      }
      for (int j = 0; j < d; j++) sums[j] += row[j] = g[j];
    }
    for (int j = 0; j < d && job_.rows.center; j++) {
      const Wide shift = (job_.rows.means * 2 * upstream * mean_less(other, j) - sums[j]) / double(n_);
      for (Index i = 0; i < n_; i++) rows_[i * d + j] += shift;
    }
    group.write(rows_, n_ * d, out);
  }

 private:
  const Job& job_;
  const Index n_;
  const double weight_;
  Wide *const rows_, *const scales_;
};

template <bool Backward, class Size>
BURES_INLINE Mask tiny_rows(const Job& job, const Operands& operands, const Group& group, Size d, Wide* memory) {
  TinyBatch x(job, 0, operands.inputs[0], group, d, memory),
      y(job, 1, operands.inputs[1], group, d, memory + (d + 1) * job.n);
  Wide value;
  const Mask is_taken = tiny_distance<Backward>(job, x.covariance, y.covariance, value);
  if constexpr (!Backward) {
    if (job.rows.means) value += sum_to(d, [&](int j) { return x.mean_less(y, j) * x.mean_less(y, j); });
    return group.write(value, operands.result), is_taken;
  }
  const Wide upstream = kept_or_nan(is_taken, group.read(operands.result));
  if (operands.gradients[0].data) x.pull_back(upstream, y, group, operands.gradients[0]);
  if (operands.gradients[1].data) y.pull_back(upstream, x, group, operands.gradients[1]);
  return is_taken;
}

}  // namespace bures
