// The Newton-Schulz iteration for the polar factor. X is kept tall, so that G = X^T X needs no transposed copy.
// A quintic step on p x k costs 3 p k^2 + k^3 operations: G and its square are symmetric.
#pragma once
#include "batch.h"
#include "multiply.h"

namespace bures {

struct Schedule {
  const double (*steps)[3];
  Index length;
};

// Factors put their rank first, so the iteration leaves out the zeros at the end of M.
struct Extent {
  Index rows, columns;
};

template <class T>
Extent extent_of(const T* m, Index rows, Index columns) {
  auto needed = [&](Index count, Index stride, Index length, Index inner_stride) {
    for (; count > 1; count--)
      for (Index j = 0; j < length; j++)
        if (m[(count - 1) * stride + j * inner_stride] != 0) return count;
    return count;
  };
  const Index kept_rows = needed(rows, columns, columns, 1);
  return {kept_rows, needed(columns, 1, kept_rows, columns)};
}

template <class T>
void gram(const Team& team, Matrix<T> x, Index depth, Matrix<T> g) {
  if (depth <= kLongestSum) {
    product(team, transposed(x), x.block(0, 0, depth, x.columns), g, {}, Shape::kSymmetric);
    return team.barrier();
  }
  Scratch scratch(team);
  pack(team, source_of(symmetric_product<T>(team, scratch, source_of(x).flipped(), source_of(x))), g.rows, g.columns,
       g);
}

template <class T>
double frobenius(Matrix<T> a) {
  double sum = 0;
  for (Index i = 0; i < a.rows; i++) sum += dot(a[i], a[i], a.columns);
  return std::sqrt(sum);
}

// One step is X <- a X + root X (b G + c G^2).
template <class T>
struct Step {
  T a, b, c, root;
};

// The first step also rescales X: |G|_F bounds the squared top singular value more tightly than |X|_F^2.
template <class T>
BURES_INLINE Step<T> step_of(Schedule schedule, Index step, Matrix<T> g) {
  const auto [a, b, c] = schedule.steps[step];
  if (step > 0) return {T(a), T(b), T(c), 1};
  const double shrink = 1 / frobenius(g), root = std::sqrt(shrink);
  return {T(a * root), T(b * shrink), T(c * shrink * shrink), T(root)};
}

// `iterate` for an X of one vector each way, in place.
template <class T>
void iterate_small(Matrix<T> x, Index p, Index k, Schedule schedule) {
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr int n = kLanes<T>;
  alignas(64) T g[n * n], h[n * n];
  for (Index step = 0; step < schedule.length; step++) {
    Small<T> gram{}, square{}, next{};
    gram.template add_product<1, n>(x.data, x.data, p);
    gram.blend_into(g, 1, 0, x.data);
    const auto [a, b, c, root] = step_of(schedule, step, Matrix<T>{g, n, n, n});
    square.template add_product<1, n>(g, g, k);
    square.blend_into(h, c, b, g);
    next.template add_product<n, 1>(x.data, h, k);
    next.blend_into(x.data, root, a, x.data);
  }
}

// Iterates on the p x k top left of x, which has norm 1, and returns whichever of x and spare holds the result.
template <class T>
Matrix<T> iterate(const Team& team, Matrix<T> x, Matrix<T> spare, Index p, Index k, Schedule schedule) {
  [[maybe_unused]] const FlushSubnormals flush;
  Scratch scratch(team);
  const Matrix<T> g = scratch.matrix<T>(k, k), h = scratch.matrix<T>(k, k);
  for (Index step = 0; step < schedule.length; step++) {
    if (k > kBlockRows && team.all_interrupted()) break;
    gram(team, x, p, g);
    const auto [a, b, c, root] = step_of(schedule, step, g);
    if (c == 0) {
      product(team, plain(x), g.block(0, 0, k, g.columns), spare, {root * b, a, x.data});
    } else {
      product(team, transposed(g), g.block(0, 0, k, g.columns), h, {c, b, g.data}, Shape::kSymmetric);
      team.barrier();
      product(team, plain(x), h.block(0, 0, k, h.columns), spare, {root, a, x.data});
    }
    team.barrier();
    std::swap(x, spare);
  }
  return x;
}

template <class T>
void polar(const Team& team, const Tensor& m, const Tensor& out, Schedule schedule) {
  const Extent extent = extent_of(static_cast<const T*>(m.data), m.rows, m.columns);
  const double norm = safe_norm(static_cast<const T*>(m.data), m.rows * m.columns);
  Source unit{m};
  unit.scale = reciprocal_or_zero(norm);
  if (!(unit.scale > 0)) return fill(team, out, norm * 0);
  const bool is_tall = extent.rows >= extent.columns;
  const Index p = std::max(extent.rows, extent.columns), k = std::min(extent.rows, extent.columns);
  Scratch scratch(team);
  Matrix<T> x = scratch.matrix<T>(p, k);
  pack(team, is_tall ? unit : unit.flipped(), p, k, x);
  if (Small<T>::holds(team, x))
    iterate_small(x, p, k, schedule);
  else
    x = iterate(team, x, scratch.matrix<T>(p, k), p, k, schedule);
  if (is_tall) return unpack(team, x, out);
  const Matrix<T> wide = scratch.matrix<T>(k, p);
  transpose(team, x, wide);
  unpack(team, wide, out);
}

}  // namespace bures
