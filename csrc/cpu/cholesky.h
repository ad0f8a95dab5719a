// Pivoted Cholesky in float64, by the rule of backends/cholesky.py.
// The leader builds a panel of rows with no column moved. Then the columns that are left close ranks, and the
// team takes the panel off them.
#pragma once
#include "batch.h"
#include "multiply.h"

namespace bures {

struct Factor {
  double* r;  // null where only the pivots are wanted
  int32_t* pivots;
  Index d;
  Factor entry(Index i) const { return {r + i * d * d, pivots + i * d, d}; }
  Tensor rows(Index count) const { return {r, true, false, count, d}; }
  double pivot(Index i) const { return r[i * d + pivots[i]]; }

  // Pivots may come from the caller and become addresses, so any that is no column ends the rank.
  Index rank() const {
    return std::find_if(pivots, pivots + d, [this](int32_t pivot) { return pivot < 0 || pivot >= d; }) - pivots;
  }
};

struct Cutoff {
  double own, largest;
};

// What a factorisation saw. Shares are of a variable's own diagonal entry.
struct Findings {
  Index rank, live;    // live variables are those above the cut-off's share of the largest
  double least_pivot;  // the least share that a pivot had left
  double least_left;   // the least share left of a live variable that is no pivot
  double misfit;       // |A - R^T R|_F^2, in the units of R
};

// One row of R at a time. Each waits for the last, so the steps keep to whole vectors and one pass.
class Elimination {
 public:
  Findings findings{0, 0, 1, 1, 0};

  // `a` is read in the blocks on and above its diagonal.
  Elimination(Scratch& scratch, Matrix<double> a) : a_(a), notes_(scratch.matrix<double>(kNotes, a.columns)) {}

  void start(Cutoff cutoff, Index d, const double* sizes) {
    double largest = 0;
    for (Index j = 0; j < d; j++) largest = std::max(largest, a_[j][j]);
    faintest_ = cutoff.largest * largest;
    for (Index j = 0; j < a_.columns; j++) {
      notes_[kRemaining][j] = notes_[kDiagonal][j] = a_[j][j];
      notes_[kFloor][j] = cutoff.own * std::abs(a_[j][j]) + faintest_;
      notes_[kUnused][j] = 1, notes_[kColumn][j] = j, notes_[kSize][j] = sizes && j < d ? sizes[j] : 1;
      findings.live += a_[j][j] > faintest_;
    }
    seek();
  }

  // Writes row `index` of the panel and returns its pivot's column, or -1 at the end of the rank.
  Index next_row(Matrix<double> panel, Index index) {
    const Wide square = max_lanes(best_.value);
    if (!(square[0] > 0)) return -1;
    const auto p = static_cast<Index>(max_lanes(best_.value == square ? best_.column : Wide{})[0]);
    const double pivot = std::sqrt(square[0]);
    findings.least_pivot = std::min(findings.least_pivot, square[0] / notes_[kDiagonal][p]);
    Best best;
    Index j = first_;
    for (; j + 4 * kWide <= a_.columns; j += 4 * kWide) eliminate<4>(panel, index, p, pivot, j, best);
    for (; j + 2 * kWide <= a_.columns; j += 2 * kWide) eliminate<2>(panel, index, p, pivot, j, best);
    if (j < a_.columns) eliminate<1>(panel, index, p, pivot, j, best);
    best_ = best;
    clamped_ += best.clamped * (2 * square[0] * notes_[kSize][p] * notes_[kSize][p]);
    return static_cast<Index>(notes_[kColumn][p]);
  }

  // Row i of a panel that began at `first`, with its columns in their first order.
  void write(const double* row, Index first, Index d, double* out) const {
    const double *sizes = notes_[kSize], *columns = notes_[kColumn];
    if (first == 0)
      return for_wides(d, [&](Index j, auto n) { store_wide(out + j, load(row + j) * load(sizes + j), n); });
    std::fill_n(out, d, 0.0);
    for (Index j = first; j < d; j++) out[static_cast<Index>(columns[j])] = row[j] * sizes[j];
  }

  // Moves the unused ones of the next `count` variables to the places of the panel's pivots.
  void close_ranks(Matrix<double> panel, Index count) {
    const Index end = first_ + count;
    for (Index from = first_, to = end; from < end; from++) {
      if (notes_[kUnused][from] == 0) continue;
      while (to < a_.columns && notes_[kUnused][to] != 0) to++;
      if (to == a_.columns) break;  // only after an interrupt or a NaN
      const Index block = to / kPad<double> * kPad<double>;
      for (Index j = from + 1; j < block + kPad<double>; j++) a_[j][to] = a_[from][j];
      std::copy(a_[from] + block, a_[from] + a_.columns, a_[to] + block);
      a_[to][to] = a_[from][from];
      for (Index i = 0; i < count; i++) panel[i][to] = panel[i][from];
      for (int note = 0; note < kNotes; note++) notes_[note][to] = notes_[note][from];
    }
    first_ = end;
    seek();
  }

  // The last panel must be off `a` already.
  void inspect_what_is_left(Index d) {
    const double *sizes = notes_[kSize], *unused = notes_[kUnused];
    findings.misfit = sum_lanes(clamped_);
    for (Index i = first_; i < d; i++) {
      if (unused[i] == 0) continue;
      if (notes_[kDiagonal][i] > faintest_)
        findings.least_left = std::min(findings.least_left, notes_[kRemaining][i] / notes_[kDiagonal][i]);
      const double corner = a_[i][i] * sizes[i] * sizes[i];
      findings.misfit += corner * corner + 2 * sum_wides(d - i - 1, [&](Index j, auto n) {
                                             j += i + 1;
                                             const Wide entry = load_wide(a_[i] + j, n) * load_wide(sizes + j, n) *
                                                                load_wide(unused + j, n) * sizes[i];
                                             return entry * entry;
                                           });
    }
  }

 private:
  enum Note { kRemaining, kDiagonal, kFloor, kUnused, kColumn, kSize, kNotes };

  // Each lane's candidate for the next pivot.
  struct Best {
    Wide value = {}, column = {}, clamped = {};
    BURES_INLINE void offer(Wide remaining, Wide floor, Wide columns) {
      const Wide candidate = remaining > floor ? remaining : Wide{};
      column = candidate > value ? columns : column;
      value = larger(candidate, value);
    }
  };

  void seek() {
    Best best;
    for (Index j = first_; j < a_.columns; j += kWide)
      best.offer(load(notes_[kRemaining] + j), load(notes_[kFloor] + j), indices_from(j));
    best_ = best;
  }

  BURES_INLINE Wide entries(Index p, Index j) const {
    if (j + kWide > p) return load(a_[p] + j);
    Wide column = {};
#pragma GCC unroll 8
    for (Index lane = 0; lane < kWide; lane++) column[lane] = a_[j + lane][p];
    return column;
  }

  template <int Vectors>
  BURES_INLINE void eliminate(Matrix<double> panel, Index index, Index p, double pivot, Index first, Best& best) const {
    Wide known[Vectors] = {};
    for (Index i = 0; i < index; i++)
      for (int v = 0; v < Vectors; v++) known[v] += panel[i][p] * load(panel[i] + first + v * kWide);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) {
      const Index j = first + v * kWide;
      const Wide columns = indices_from(j), limit = broadcast(pivot);
      const Wide unused = columns == double(p) ? Wide{} : load(notes_[kUnused] + j);
      const Wide free = (entries(p, j) - known[v]) * (unused * (1 / pivot)),
                 held = larger(free < limit ? free : limit, -limit);
      const Wide row = columns == double(p) ? limit : held, excess = (free - held) * load(notes_[kSize] + j);
      const Wide remaining = (load(notes_[kRemaining] + j) - row * row) * unused;
      store(panel[index] + j, row), store(notes_[kUnused] + j, unused), store(notes_[kRemaining] + j, remaining);
      best.offer(remaining, load(notes_[kFloor] + j), columns);
      best.clamped += excess * excess;
    }
  }

  const Matrix<double> a_, notes_;
  Index first_ = 0;
  double faintest_ = 0;
  Best best_;
  Wide clamped_ = {};
};

inline void eliminate_panels(const Team& team, Matrix<double> a, Cutoff cutoff, Factor out, const double* sizes,
                             Findings* findings) {
  const Index d = out.d, height = std::min<Index>(d, d > 512 ? 64 : d > 40 ? 32 : 40);
  Scratch scratch(team);
  const Matrix<double> panel = scratch.matrix<double>(height, d);
  Elimination elimination(scratch, a);
  if (team.leads()) {
    elimination.start(cutoff, d, sizes);
    std::fill_n(out.pivots, d, -1);
  }
  Index rank = 0;
  for (bool more = true; more;) {
    const Index first = rank, last = std::min(rank + height, d);
    for (Index i = first; team.leads() && i < last; i++)
      if ((out.pivots[i] = elimination.next_row(panel, i - first)) < 0) break;
    team.barrier();
    rank = std::find(out.pivots + first, out.pivots + last, -1) - out.pivots;
    const Range mine = team.share(rank - first);
    for (Index i = mine.begin; out.r && i < mine.end; i++)
      elimination.write(panel[i], first, d, out.r + (first + i) * d);
    if (rank == d) break;
    more = rank == last && !team.all_interrupted();
    if (more && team.leads()) elimination.close_ranks(panel, height);
    team.barrier();
    const Index top = more ? rank : first, size = a.rows - top;
    product(team, transposed(panel).at(top, 0), panel.block(0, top, rank - first, size), a.block(top, top, size, size),
            {-1, 1, a[top] + top}, Shape::kUpper);
    team.barrier();
  }
  if (team.leads()) {
    if (rank < d) elimination.inspect_what_is_left(d);
    *findings = elimination.findings;
    findings->rank = rank;
  }
  if (out.r) fill(team, {out.r + rank * d, true, false, d - rank, d}, 0);
}

// The leader reads all of a panel's pivot rows, so a smaller matrix is best left in its own cache.
constexpr Index kFactoredByTeam = 400;

// Column j of R is multiplied by sizes[j], if given. `a` is destroyed.
inline Findings cholesky(const Team& team, Matrix<double> a, Cutoff cutoff, Factor out, const double* sizes = nullptr) {
  Scratch scratch(team);
  Findings* findings = scratch.array<Findings>(1);
  auto eliminate = [&](const Team& workers) { return eliminate_panels(workers, a, cutoff, out, sizes, findings), 1; };
  if (!team.narrowed(out.d < kFactoredByTeam, eliminate)) throw std::bad_alloc();
  return *findings;
}

// The covariance is summed as T. It is also left in `whole`, unless that is null.
template <class T = double>
Findings factor_batch(const Team& team, const Batch& x, Cutoff cutoff, Factor out, const Tensor& whole = {}) {
  Scratch scratch(team);
  const Source rows = unit_rows(team, scratch, x);
  const Matrix<T> a = multiply<T>(team, scratch, rows.flipped(), rows, Shape::kUpper);
  if (whole.data || sizeof(T) == 4) mirror(team, a, Half::kUpper);
  if (whole.data) unpack(team, a, whole), team.barrier();
  if constexpr (sizeof(T) == 8) {
    return cholesky(team, a, cutoff, out);
  } else {
    const Matrix<double> wide = scratch.matrix<double>(out.d, out.d);
    pack(team, source_of(a), out.d, out.d, wide);
    return cholesky(team, wide, cutoff, out);
  }
}

inline void factor_matrix(const Team& team, const Tensor& matrix, Cutoff cutoff, Factor out) {
  Scratch scratch(team);
  const Matrix<double> a = scratch.matrix<double>(out.d, out.d);
  pack(team, Source{matrix}, out.d, out.d, a);
  cholesky(team, a, cutoff, out);
}

}  // namespace bures
