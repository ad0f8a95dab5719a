// The reduction of a small matrix, to tridiagonal form, one reflection at a time.
#pragma once
#include "reduced.h"

namespace bures {

// One pass over a row group both takes off the last reflection, A -= v w^T + w v^T, and adds its share of A u
// for the next, so that the matrix crosses the caches once a step. `a` begins at row `top`.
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
      const Wide entry = load(a[r] + j) - vi[r] * wj - wi[r] * vj;
      store(a[r] + j, entry);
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

// One member's part in the steps. Each repeats the work on vectors, which leaves one barrier a step.
class Steps {
 public:
  Steps(const Team& team, Scratch& scratch, const Reduced& t, Index size)
      : t_(t), size_(size), vectors_(scratch.matrix<double>(kRows * team.size, 2 * size)) {
    for (int row = 0; row < 3; row++) std::fill_n(vectors_[kRows * team.rank + row], size, 0.0);
  }

  // `own` holds this member's blocks of rows, which are every `team.size`th. `pivot_row` is the first step's.
  void take(const Team& team, Range steps, Matrix<double> own, const double* pivot_row) const {
    constexpr Index pad = kPad<double>;
    const Index size = size_, k = t_.k, base = kRows * team.rank;
    auto blocks_before = [&](Index block) { return team.size == 1 ? block : ceil_div(block - team.rank, team.size); };
    double *w = vectors_[base + 2], *p = vectors_[base + 3];
    for (Index i = steps.begin; i < steps.end; i++) {
      if (i % 16 == 15 && k - i > 2 * kBlockRows && team.all_interrupted()) return;
      double *v = vectors_[base + i % 2], *u = vectors_[base + 1 - i % 2];
      const Index first = i / pad * pad, next = (i + 1) / pad;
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
      if (team.leads()) t_.at(i, 0) = u[i], t_.at(i, 1) = reflection.image;
      for (Index j = first; j < size; j += kWide) {
        const Wide reflector = reflection.entries(load(u + j), j, row + 1);
        store(u + j, reflector), store(p + j, Wide{}), store(p + size + j, Wide{});
        if (team.leads() && j < k) store_wide(t_.reflectors[i] + j, reflector, std::min(kWide, k - j));
      }
      // Blocks are walked to and fro, so that they stay in one core's cache if they can.
      for (Index lowest = blocks_before(next), end = blocks_before(size / pad), turn = lowest; turn < end; turn++) {
        const Index place = i % 2 ? turn : lowest + end - 1 - turn, start = (place * team.size + team.rank) * pad;
        for (Index top = std::max(start, (i + 1) / 4 * 4); top < std::min(start + pad, k); top += 4)
          reflect_rows(own.block(place * pad + top - start, 0, 4, size), top, v, w, u, p);
      }
      pivot_row = own[blocks_before(next) * pad + (i + 1) % pad];
      if (team.size > 1) pivot_row = exchange(team, i, p, pivot_row);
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
    }
  }

 private:
  static constexpr Index kRows = 8;  // a member's v, u, w and A u, and its posts between two rows that nobody uses

  // Two places take turns, so that none is overwritten while another member still reads it.
  double* posted(int rank, Index step) const { return vectors_[kRows * rank + 5 + step % 2]; }

  // Posts this member's share of A u, and the next row if that is its own. Gives that row.
  const double* exchange(const Team& team, Index i, const double* p, const double* next_row) const {
    const Index first = i / kPad<double> * kPad<double>, count = size_ - first;
    const int owner = (i + 1) / kPad<double> % team.size;
    double* post = posted(team.rank, i);
    for (Index j = first; j < size_; j += kWide) store(post + j, load(p + j) + load(p + size_ + j));
    if (team.rank == owner) std::copy_n(next_row + first, count, post + size_ + first);
    team.barrier();
    for (int member = 0; member < team.size; member++) prefetch_row(posted(member, i) + first, count);
    prefetch_row(posted(owner, i) + size_ + first, count);
    return posted(owner, i) + size_;
  }

  const Reduced t_;
  const Index size_;
  const Matrix<double> vectors_;
};

// A smaller trailing block is quicker on one thread, and fewer steps than this do not pay for dealing the rows.
constexpr Index kReducedByTeam = 192, kLeastSharedSteps = 96;

inline void reduce_to_tridiagonal(const Team& team, Matrix<double> a, const Reduced& t) {
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr Index pad = kPad<double>;
  const Index size = a.columns, larger = t.k - kReducedByTeam;
  const Index shared = team.size > 1 && larger >= kLeastSharedSteps ? larger : 0;
  Scratch scratch(team);
  const Steps steps(team, scratch, t, size);
  if (shared) {
    // A member copies its blocks together. Where they lie, its processor would fetch ahead into the next member's
    // rows, and take those from it at every step.
    const Index height = ceil_div(size / pad, team.size) * pad;
    const Matrix<double> own = scratch.matrix_each<double>(height, size);
    auto for_rows = [&](Index from, auto copy) {
      for (Index place = 0, left = team.rank * pad; left < size; place += pad, left += team.size * pad)
        for (Index i = std::max(left, from); i < left + pad; i++)
          copy(a[i] + left, own[place + i - left] + left, size - left);
    };
    for_rows(0, [](double* given, double* copy, Index count) { std::copy_n(given, count, copy); });
    steps.take(team, {0, shared}, own, a[0]);
    for_rows(shared, [](double* given, double* copy, Index count) { std::copy_n(copy, count, given); });
    team.barrier();
  }
  if (team.leads()) steps.take(team.alone(), {shared, t.k}, a, a[shared]);
}

}  // namespace bures
