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

// `a` is read in the blocks on and above its diagonal, and destroyed. Its entries are at most about 1.
inline void tridiagonalize(const Team& whole, Matrix<double> a, const Tridiagonal& t) {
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
    const double diagonal = u[i], head = i + 1 < k ? u[i + 1] : 0, rest = sum_lanes(squares);
    const bool reflects = rest > 1e-280;
    const double length = reflects ? std::copysign(std::sqrt(head * head + rest), head) : -head;
    const double scale = reflects ? 1 / std::sqrt(length * (length + head)) : 0;
    for (Index j = first; j < size; j += kWide) {
      const Wide columns = indices_from(j), uj = load(u + j);
      const Wide reflector = columns > row ? (columns > row + 1 ? uj : uj + length) * scale : Wide{};
      store(u + j, reflector), store(p + j, Wide{}), store(p + size + j, Wide{});
      if (team.leads() && j < k) store_wide(t.reflectors[i] + j, reflector, std::min(kWide, k - j));
    }
    if (team.leads()) t.diagonal[i] = diagonal, t.off[i] = -length;
    // Blocks are dealt once and for all, and walked to and fro, so that they stay in one core's cache if they can.
    for (Index lowest = (i + 1) / pad, end = ceil_div(k, pad), turn = lowest; turn < end; turn++)
      if (const Index block = i % 2 ? turn : lowest + end - 1 - turn; team.size == 1 || block % team.size == team.rank)
        for (Index top = std::max(block * pad, (i + 1) / 4 * 4); top < std::min(block * pad + pad, k); top += 4)
          reflect_rows(a, top, v, w, u, p);
    pivot_row = a[i + 1];
    if (team.size > 1) {
      // All that crosses between cores is written in one burst and fetched in another, the next row included.
      const int owner = (i + 1) / pad % team.size;
      double* post = posted(team.rank, i);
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

enum class Basis { kOriginal, kTridiagonal };

// A whole symmetric F becomes Q F Q^T, or Q^T F Q on the way `to` the tridiagonal basis.
// A block of reflections is I - V^T Z. With Y = Z F - (Z F Z^T) V / 2, it takes V^T Y + Y^T V off F.
template <class T>
void reflect_in_blocks(const Team& team, const Tridiagonal& t, Matrix<T> f, Basis to) {
  [[maybe_unused]] const FlushSubnormals flush;
  constexpr Index pad = kPad<T>;
  const Index size = f.rows, most = size <= 48 ? pad : size <= 192 ? 16 : size <= 768 && team.size == 1 ? 32 : 64;
  const Index blocks = ceil_div(t.k - 2, most);
  const bool back = to == Basis::kOriginal;
  const Team alone = team.alone();
  Scratch scratch(team);
  const Matrix<T> rows = scratch.matrix<T>(4 * most, size), columns = scratch.matrix<T>(size + most, most);
  for (Index turn = 0; turn < blocks; turn++) {
    const Index top = (back ? blocks - 1 - turn : turn) * most, m = size - top, b = std::min(most, m);
    if (size > kBlockRows && team.all_interrupted()) return;
    // V lies on both sides of Y, so that one product of twice the depth makes both terms.
    const Matrix<T> v = rows.block(0, top, b, m), y = rows.block(b, 0, b, size), z = rows.block(3 * b, top, b, m);
    const Matrix<T> flipped = columns.block(0, 0, m, b), small = columns.block(size, 0, b, b);
    const Range mine = team.share(m, pad), wide = team.share(size, pad);
    auto flip = [&](Matrix<T> from) {
      transpose(alone, from.block(0, mine.begin, b, mine.size()), flipped.block(mine.begin, 0, mine.size(), b));
      team.barrier();
    };
    for (Index i = 0; i < b; i++)
      for (Index j = top + mine.begin; j < top + mine.end; j += kWide) {
        const bool is_stored = top + i < t.k && j >= (top + i) / kPad<double> * kPad<double> && j < t.k;
        const Wide entries = is_stored ? load_wide(t.reflectors[top + i] + j, std::min(kWide, t.k - j)) : Wide{};
        store_wide(rows[i] + j, entries), store_wide(rows[2 * b + i] + j, entries);
      }
    flip(v);
    product(team, plain(v), flipped, small);
    // Only the rows from `top` on are kept whole, and on the way back a block of rows joins them.
    if (back && turn > 0) transpose(team, f.block(top + b, top, m - b, b), f.block(top, top + b, b, m - b));
    team.barrier();
    for (Index done = 0; done < b; done++) {
      const Index i = back ? b - 1 - done : done, known = back ? i + 1 : 0;
      for (Index j = mine.begin; j < mine.end; j += kLanes<T>) {
        Vec<T> sum = load(v[i] + j);
        for (Index other = known; other < known + done; other++) sum -= small[i][other] * load(z[other] + j);
        store(z[i] + j, sum);
      }
    }
    flip(z);
    product(alone, plain(z), f.block(top, wide.begin, m, wide.size()), y.block(0, wide.begin, b, wide.size()));
    team.barrier();
    product(team, plain(y).at(0, top), flipped, small);
    team.barrier();
    const Matrix<T> part = y.block(0, top + mine.begin, b, mine.size());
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

// Each block hands most of F from one core to another, which a smaller matrix has too little work to pay for.
inline bool is_reflected_alone(Index k) { return k < 384; }

template <class T>
void change_basis(const Team& team, const Tridiagonal& t, Matrix<T> f, Basis to) {
  if (t.k < 3) return;
  team.narrowed(is_reflected_alone(t.k), [&](const Team& workers) { return reflect_in_blocks(workers, t, f, to), 0; });
}

}  // namespace bures
