// The reduction of a small matrix, to tridiagonal form, one reflection at a time.
#pragma once
#include "reduced.h"

namespace bures {

// One pass over a row group both takes off the last reflection, A -= v w^T + w v^T, and adds its share of A u
// for the next, so that the matrix crosses the caches once a step.
BURES_INLINE void reflect_rows(Matrix<double> a, Index top, const double* v, const double* w, const double* u,
                               double* p) {
  constexpr int n = 4;
  const Index first = top / kPad<double> * kPad<double>;
  Wide vi[n], wi[n], ui[n], dots[n] = {};
  for (int r = 0; r < n; r++)
    vi[r] = broadcast(v[top + r]), wi[r] = broadcast(w[top + r]), ui[r] = broadcast(u[top + r]);
  auto columns = [&](Index j, bool has_twin) __attribute__((always_inline)) {
    const Wide vj = load(v + j), wj = load(w + j), uj = load(u + j);
    Wide pj = load(p + j);
#pragma GCC unroll 4
    for (int r = 0; r < n; r++) {
      const Wide entry = load(a[top + r] + j) - vi[r] * wj - wi[r] * vj;
      store(a[top + r] + j, entry);
      pj += entry * ui[r];
      if (has_twin) dots[r] += entry * uj;
    }
    store(p + j, pj);
  };
  for (Index j = first; j < first + kPad<double>; j += kWide) columns(j, false);
  if (first + kPad<double> == a.columns) return;
  for (Index j = first + kPad<double>; j < a.columns; j += kWide) columns(j, true);
  double* twins = p + a.columns;
  sum_lanes_of_four(dots, twins + top);
}

// A smaller trailing block is quicker on one thread.
constexpr Index kReducedByTeam = 320;

inline void reduce_to_tridiagonal(const Team& whole, Matrix<double> a, const Reduced& t) {
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr Index pad = kPad<double>;
  const Index size = a.columns, k = t.k;
  Scratch scratch(whole);
  // Each member repeats the work on vectors, which leaves one barrier a step. It posts its share of A u in two
  // places by turns, so that none is overwritten while another member still reads it.
  const Matrix<double> vectors = scratch.matrix<double>(6 * whole.size, 2 * size),
                       own = vectors.block(6 * whole.rank, 0, 4, size);
  double *v = own[0], *w = own[1], *u = own[2], *p = own[3];
  for (double* vector : {v, w, u}) std::fill_n(vector, size, 0.0);
  auto posted = [&](int rank, Index step) { return vectors[6 * rank + 4 + step % 2]; };
  const double* pivot_row = a[0];
  Team team = whole;
  for (Index i = 0; i < k; i++) {
    if (team.size > 1 && k - i < kReducedByTeam) {
      if (!team.leads()) return;
      team = team.alone();
    }
    if (i % 16 == 15 && k - i > 2 * kBlockRows && team.all_interrupted()) return;
    const Index first = i / pad * pad;
    const double vi = v[i], wi = w[i], row = i;
    Wide squares = {};
    for (Index j = first; j < size; j += kWide) {
      const Wide columns = indices_from(j), vj = load(v + j), wj = load(w + j);
      const Wide entry = load(pivot_row + j) - vi * wj - wi * vj, tail = columns > row + 1 ? entry : Wide{};
      squares += tail * tail;
      store(u + j, entry);
      if (j < first + pad) store(v + j, columns > row ? vj : Wide{}), store(w + j, columns > row ? wj : Wide{});
    }
    const Reflection reflection(i + 1 < k ? u[i + 1] : 0, sum_lanes(squares));
    if (team.leads()) t.at(i, 0) = u[i], t.at(i, 1) = reflection.image;
    for (Index j = first; j < size; j += kWide) {
      const Wide reflector = reflection.entries(load(u + j), j, row + 1);
      store(u + j, reflector), store(p + j, Wide{}), store(p + size + j, Wide{});
      if (team.leads() && j < k) store_wide(t.reflectors[i] + j, reflector, std::min(kWide, k - j));
    }
    if (whole.size > 1 && team.leads() && i + 1 < k) prefetch_row<true>(t.reflectors[i + 1] + first, k - first);
    const int owner = (i + 1) / pad % team.size;
    double* post = posted(team.rank, i);
    if (team.size > 1) prefetch_row<true>(post + first, size - first);
    if (team.size > 1 && team.rank == owner) prefetch_row<true>(post + size + first, size - first);
    // Blocks are dealt once and for all, and walked to and fro, so that they stay in one core's cache if they can.
    for (Index lowest = (i + 1) / pad, end = ceil_div(k, pad), turn = lowest; turn < end; turn++)
      if (const Index block = i % 2 ? turn : lowest + end - 1 - turn; team.size == 1 || block % team.size == team.rank)
        for (Index top = std::max(block * pad, (i + 1) / 4 * 4); top < std::min(block * pad + pad, k); top += 4)
          reflect_rows(a, top, v, w, u, p);
    pivot_row = a[i + 1];
    if (team.size > 1) {
      // All that crosses between cores is written in one burst and fetched in another, the next row included.
      for (Index j = first; j < size; j += kWide) store(post + j, load(p + j) + load(p + size + j));
      if (team.rank == owner) std::copy(pivot_row + first, pivot_row + size, post + size + first);
      team.barrier();
      pivot_row = posted(owner, i) + size;
      for (int member = 0; member < team.size; member++) prefetch_row(posted(member, i) + first, size - first);
      prefetch_row(pivot_row + first, size - first);
    }
    Wide along = {};
    for (Index j = first; j < size; j += kWide) {
      Wide sum = team.size == 1 ? load(p + j) + load(p + size + j) : Wide{};
      for (int member = 0; member < team.size && team.size > 1; member++) sum += load(posted(member, i) + j);
      along += sum * load(u + j);
      store(w + j, sum);
    }
    const double half = sum_lanes(along) / 2;
    for (Index j = first; j < size; j += kWide)
      store(w + j, indices_from(j) > row ? load(w + j) - half * load(u + j) : Wide{});
    std::swap(u, v);
  }
}

}  // namespace bures
