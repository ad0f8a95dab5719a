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

template <class T>
void sylvester(const Team& team, const Tensor& s, const Tensor& g, const Tensor& out, Schedule schedule) {
  const Index d = s.rows;
  const double size_g = safe_norm(static_cast<const T*>(g.data), d * d);
  Source unit_s{s}, unit_g{g};
  unit_s.scale = reciprocal_or_zero(safe_norm(static_cast<const T*>(s.data), d * d));
  unit_g.scale = reciprocal_or_zero(size_g);
  Scratch scratch(team);
  auto square = [&] { return scratch.matrix<T>(d, d); };
  const Matrix<T> x = square(), e = square(), first = square(), second = square(), third = square();
  auto deep = [&](Matrix<T> b) { return b.block(0, 0, d, b.columns); };
  pack(team, unit_s, d, d, x);
  pack(team, unit_g, d, d, e);
  for (Index step = 0; step < schedule.length; step++) {
    [[maybe_unused]] const FlushSubnormals flush;
    const T a = schedule.steps[step][0], b = schedule.steps[step][1];
    product(team, plain(x), deep(e), first);
    product(team, transposed(x), deep(x), second, {}, Shape::kSymmetric);
    team.barrier();
    add_with_transpose<T>(team, first, 1, -0.5, third);
    team.barrier();
    product(team, plain(x), deep(third), first, {2 * b, a, e.data});
    team.barrier();
    product(team, transposed(x), deep(second), third, {b, a, x.data}, Shape::kSymmetric);
    team.barrier();
    add_with_transpose<T>(team, first, 0.5, 1, e);
    add_with_transpose<T>(team, third, 0.5, 1, x);
    team.barrier();
  }
  unpack(team, e, out, 0.5 * size_g * unit_s.scale);
}

}  // namespace bures
