// A = Q T Q^T with T tridiagonal, by Householder reflections, and the change of basis by Q.
// With quadrature.h this gives a function of a symmetric matrix for 10 k^3 / 3 operations, and no eigenvectors.
#pragma once
#include "multiply.h"

namespace bures {

// Q = H(0) H(1) ..., where H(i) = I - v v^T for row i of `reflectors`. That row is zero up to column i, and is
// stored from the block of kPad that holds its diagonal.
struct Tridiagonal {
  Index k;
  double *diagonal, *off;  // off[i] joins i and i + 1, and the last is 0
  Matrix<double> reflectors;

  static constexpr Index doubles(Index k) { return k * (k + 2); }
  static Tridiagonal in(double* memory, Index k) { return {k, memory, memory + k, {memory + 2 * k, k, k, k}}; }
};

// One pass over a row group both takes off the last reflection, A -= v w^T + w v^T, and adds its share of A u
// for the next, so that the matrix crosses the caches once a step.
BURES_INLINE void reflect_rows(Matrix<double> a, Index top, const double* v, const double* w, const double* u, double* p) {
  constexpr int n = 4;
  const Index first = top / kPad<double> * kPad<double>;
  Wide vi[n], wi[n], ui[n], dots[n] = {};
  for (int r = 0; r < n; r++) vi[r] = broadcast(v[top + r]), wi[r] = broadcast(w[top + r]), ui[r] = broadcast(u[top + r]);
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

// A trailing block with fewer rows for each member than this is quicker on one thread.
constexpr Index kReflectedRowsPerMember = 112;

// `a` is read in the blocks on and above its diagonal, and destroyed. Its entries are at most about 1.
inline void tridiagonalize(const Team& whole, Matrix<double> a, const Tridiagonal& t) {
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr Index pad = kPad<double>;
  const Index size = a.columns, k = t.k;
  Scratch scratch(whole);
  // Each member repeats the work on vectors, which leaves one barrier a step. Its shares of A u alternate
  // between two places, so that none is overwritten while another member still reads it.
  const Matrix<double> vectors = scratch.matrix<double>(5 * whole.size, 2 * size);
  double *v = vectors[5 * whole.rank], *w = vectors[5 * whole.rank + 1], *u = vectors[5 * whole.rank + 2];
  for (double* vector : {v, w, u}) std::fill_n(vector, size, 0.0);
  auto share = [&](int rank, Index step) { return vectors[5 * rank + 3 + step % 2]; };
  Team team = whole;
  for (Index i = 0; i < k; i++) {
    if (team.size > 1 && k - i < 2 * kReflectedRowsPerMember) {
      if (!team.leads()) return;
      team = team.alone();
    }
    if (i % 16 == 15 && k - i > 2 * kBlockRows && team.all_interrupted()) return;
    const Index first = i / pad * pad;
    const double vi = v[i], wi = w[i], row = i;
    Wide squares = {};
    for (Index j = first; j < size; j += kWide) {
      const Wide columns = indices_from(j), vj = load(v + j), wj = load(w + j);
      const Wide entry = load(a[i] + j) - vi * wj - wi * vj, tail = columns > row + 1 ? entry : Wide{};
      squares += tail * tail;
      store(u + j, entry);
      if (j < first + pad) store(v + j, columns > row ? vj : Wide{}), store(w + j, columns > row ? wj : Wide{});
    }
    const double diagonal = u[i], head = i + 1 < k ? u[i + 1] : 0, rest = sum_lanes(squares);
    const bool reflects = rest > 1e-280;
    const double length = reflects ? std::copysign(std::sqrt(head * head + rest), head) : -head;
    const double scale = reflects ? 1 / std::sqrt(length * (length + head)) : 0;
    double* p = share(team.rank, i);
    for (Index j = first; j < size; j += kWide) {
      const Wide columns = indices_from(j), uj = load(u + j);
      const Wide reflector = columns > row ? (columns > row + 1 ? uj : uj + length) * scale : Wide{};
      store(u + j, reflector), store(p + j, Wide{}), store(p + size + j, Wide{});
      if (team.leads() && j < k) store_wide(t.reflectors[i] + j, reflector, std::min(kWide, k - j));
    }
    if (team.leads()) t.diagonal[i] = diagonal, t.off[i] = -length;
    // Blocks are dealt once and for all, so that each stays in one core's cache.
    for (Index block = (i + 1) / pad; block * pad < k; block++)
      if (team.size == 1 || block % team.size == team.rank)
        for (Index top = std::max(block * pad, (i + 1) / 4 * 4); top < std::min(block * pad + pad, k); top += 4)
          reflect_rows(a, top, v, w, u, p);
    team.barrier();
    Wide along = {};
    for (Index j = first; j < size; j += kWide) {
      Wide sum = {};
      for (int member = 0; member < team.size; member++)
        sum += load(share(member, i) + j) + load(share(member, i) + size + j);
      along += sum * load(u + j);
      store(w + j, sum);
    }
    const double half = sum_lanes(along) / 2;
    for (Index j = first; j < size; j += kWide)
      store(w + j, indices_from(j) > row ? load(w + j) - half * load(u + j) : Wide{});
    std::swap(u, v);
  }
}

enum class Basis { kOriginal, kTridiagonal };

// A whole symmetric F becomes Q F Q^T, or Q^T F Q on the way `to` the tridiagonal basis.
// A block of reflections is I - V^T Z. With Y = Z F - (Z F Z^T) V / 2, it takes V^T Y + Y^T V off F.
inline void change_basis(const Team& team, const Tridiagonal& t, Matrix<double> f, Basis to) {
  if (t.k < 3) return;
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr Index pad = kPad<double>;
  const Index size = f.rows, most = size <= 48 ? 8 : size <= 192 ? 16 : size <= 768 ? 32 : 64;
  const Index blocks = ceil_div(t.k - 2, most);
  const bool back = to == Basis::kOriginal;
  const Team alone = team.alone();
  Scratch scratch(team);
  const Matrix<double> rows = scratch.matrix<double>(4 * most, size), columns = scratch.matrix<double>(size + most, most);
  for (Index turn = 0; turn < blocks; turn++) {
    const Index top = (back ? blocks - 1 - turn : turn) * most, m = size - top, b = std::min(most, m);
    if (size > kBlockRows && team.all_interrupted()) return;
    // V lies on both sides of Y, so that one product of twice the depth makes both terms.
    const Matrix<double> v = rows.block(0, top, b, m), y = rows.block(b, 0, b, size), z = rows.block(3 * b, top, b, m);
    const Matrix<double> flipped = columns.block(0, 0, m, b), small = columns.block(size, 0, b, b);
    const Range mine = team.share(m, pad), wide = team.share(size, pad);
    auto flip = [&](Matrix<double> from) {
      transpose(alone, from.block(0, mine.begin, b, mine.size()), flipped.block(mine.begin, 0, mine.size(), b));
      team.barrier();
    };
    for (Index i = 0; i < b; i++)
      for (Index j = top + mine.begin; j < top + mine.end; j += kWide) {
        const bool is_stored = top + i < t.k && j >= (top + i) / pad * pad && j < t.k;
        const Wide entries = is_stored ? load_wide(t.reflectors[top + i] + j, std::min(kWide, t.k - j)) : Wide{};
        store(rows[i] + j, entries), store(rows[2 * b + i] + j, entries);
      }
    flip(v);
    product(team, plain(v), flipped, small);
    // Only the rows from `top` on are kept whole, and on the way back a block of rows joins them.
    if (back && turn > 0) transpose(team, f.block(top + b, top, m - b, b), f.block(top, top + b, b, m - b));
    team.barrier();
    for (Index done = 0; done < b; done++) {
      const Index i = back ? b - 1 - done : done, known = back ? i + 1 : 0;
      for (Index j = mine.begin; j < mine.end; j += kWide) {
        Wide sum = load(v[i] + j);
        for (Index other = known; other < known + done; other++) sum -= small[i][other] * load(z[other] + j);
        store(z[i] + j, sum);
      }
    }
    flip(z);
    product(alone, plain(z), f.block(top, wide.begin, m, wide.size()), y.block(0, wide.begin, b, wide.size()));
    team.barrier();
    product(team, plain(y).at(0, top), flipped, small);
    team.barrier();
    const Matrix<double> part = y.block(0, top + mine.begin, b, mine.size());
    product(alone, plain(small), v.block(0, mine.begin, b, mine.size()), part, {-0.5, 1, part.data});
    team.barrier();
    product(team, transposed(v), y.block(0, 0, b, top), f.block(top, 0, m, top), {-1, 1, f[top]});
    product(team, transposed(v), rows.block(b, top, 2 * b, m), f.block(top, top, m, m), {-1, 1, f[top] + top},
            Shape::kSymmetric);
    team.barrier();
  }
  if (back) return;
  for (Index top = most; top < blocks * most; top += most)
    transpose(team, f.block(top, top - most, size - top, most), f.block(top - most, top, most, size - top));
}

}  // namespace bures
