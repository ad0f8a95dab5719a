// S Z + Z S = G by the sign iteration of Backend.sylvester. A cubic step costs 6 d^3 operations.
#pragma once
#include "polar.h"

namespace bures {

// to = alpha (A + beta A^T), which is exactly symmetric where beta is 1.
template <class T>
void add_with_transpose(const Team& team, Matrix<T> a, T alpha, T beta, Matrix<T> to) {
  constexpr Index lanes = kLanes<T>;
  alignas(64) T flipped[lanes * lanes];
  const Range mine = team.share(a.rows, lanes);
  for (Index top = mine.begin; top < mine.end; top += lanes)
    for (Index j = 0; j < a.columns; j += lanes) {
      transpose_block(a[j] + top, a.stride, flipped, lanes);
      for (Index i = 0; i < lanes; i++)
        store(to[top + i] + j, alpha * (load(a[top + i] + j) + beta * load(flipped + i * lanes)));
    }
}

// C = alpha X B + beta D for a symmetric d x d X.
template <class T>
BURES_INLINE void times(const Team& team, Matrix<T> x, Matrix<T> b, Index d, Matrix<T> c, Blend<T> blend, Shape shape) {
  if (!Small<T>::holds(team, x)) return product(team, transposed(x), b.block(0, 0, d, b.columns), c, blend, shape);
  Small<T> sums{};
  sums.template add_product<1, Small<T>::n>(x.data, b.data, d);
  sums.blend_into(c.data, blend.alpha, blend.beta, blend.d ? blend.d : b.data);
}

template <class T>
void sign_iteration(const Team& team, Matrix<T> x, Matrix<T> e, Index d, Schedule schedule) {
  [[maybe_unused]] const FlushSubnormals flush;
  Scratch scratch(team);
  const Matrix<T> first = scratch.matrix<T>(d, d), second = scratch.matrix<T>(d, d), third = scratch.matrix<T>(d, d);
  for (Index step = 0; step < schedule.length; step++) {
    if (d > kBlockRows && team.all_interrupted()) break;
    const T a = schedule.steps[step][0], b = schedule.steps[step][1];
    times(team, x, e, d, first, {}, Shape::kFull);
    times(team, x, x, d, second, {}, Shape::kSymmetric);
    team.barrier();
    add_with_transpose<T>(team, first, 1, -0.5, third);
    team.barrier();
    times(team, x, third, d, first, {2 * b, a, e.data}, Shape::kFull);
    team.barrier();
    times(team, x, second, d, third, {b, a, x.data}, Shape::kSymmetric);
    team.barrier();
    add_with_transpose<T>(team, first, 0.5, 1, e);
    add_with_transpose<T>(team, third, 0.5, 1, x);
    team.barrier();
  }
}

// To rounding, and false for NaN. The sign of a positive definite matrix is the identity.
template <class T>
bool is_identity(Matrix<T> x, Index d) {
  double gap = 0;
  for (Index i = 0; i < d; i++) gap += 2 * dot(x[i], x[i], i) + (x[i][i] - 1.0) * (x[i][i] - 1.0);
  return std::sqrt(gap / d) <= (sizeof(T) == 4 ? 5e-7 : 2e-14);
}

template <class T>
void sylvester(const Team& team, const Tensor& s, const Tensor& g, const Tensor& out, Schedule schedule) {
  const Index d = s.rows;
  const double size_g = safe_norm(static_cast<const T*>(g.data), d * d);
  Source unit_s{s}, unit_g{g};
  unit_s.scale = reciprocal_or_zero(safe_norm(static_cast<const T*>(s.data), d * d));
  unit_g.scale = reciprocal_or_zero(size_g);
  Scratch scratch(team);
  const Matrix<T> x = scratch.matrix<T>(d, d), e = scratch.matrix<T>(d, d);
  // The first steps only lift tiny eigenvalues, which most roots do not have. Try without them, and see.
  for (Index tried = sizeof(T) == 4 ? 12 : 19;; tried *= 2) {
    const Index skipped = 4 * tried > 3 * schedule.length ? 0 : schedule.length - tried;
    pack(team, unit_s, d, d, x);
    pack(team, unit_g, d, d, e);
    sign_iteration(team, x, e, d, {schedule.steps + skipped, schedule.length - skipped});
    const bool converged = is_identity(x, d);
    team.barrier();
    if (converged || skipped == 0) break;
  }
  unpack(team, e, out, 0.5 * size_g * unit_s.scale);
}

}  // namespace bures
