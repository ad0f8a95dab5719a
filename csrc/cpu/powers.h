// T^(1/2) and T^(-1/2) as sums of w (T + s)^-1: whole, times some columns, and their derivatives.
#pragma once
#include <numeric>

#include "basis.h"
#include "quadrature.h"

namespace bures {

// The power of T is `constant` times I, plus a term for each node.
struct Terms {
  const Reduced t;
  const double top;
  const Rule& rule;
  const bool inverse;

  Wide shifts(Index n) const { return n < rule.count ? load(&rule.nodes[n]) * top : broadcast(top); }
  // T (T + s)^-1 is I - s (T + s)^-1.
  Wide weights(Index n) const {
    const Wide weight = n < rule.count ? load(&rule.weights[n]) * std::sqrt(top) : Wide{};
    return inverse ? weight : -weight * shifts(n);
  }
  double constant() const {
    return inverse ? 0 : std::accumulate(rule.weights.begin(), rule.weights.end(), 0.0) * std::sqrt(top);
  }

  // For a vector of nodes from n on, calls emit(j, x) with the reciprocal of D's entry i if j is 0, and otherwise
  // with the step -L[i + j, i].
  template <int Width, class Emit>
  BURES_INLINE void factor(Pivots<Width>& chain, Index i, Index n, Emit emit) const {
    const Wide reciprocal = 1 / chain.pivot(t, i, shifts(n));
    for (int j = 0; j <= Width; j++) emit(j, j ? -chain.row[j] * reciprocal : reciprocal);
    chain.advance(reciprocal);
  }
};

// No rule has more nodes.
constexpr Index kMostNodes = 160;

// The power of a tridiagonal T. Above the diagonal, each entry of (T + s)^-1 is the one below it times a step.
class TridiagonalPower {
 public:
  // Each member makes its own table. It is small, and sharing the work would pass its cache lines to and fro.
  TridiagonalPower(const Team& team, const Terms& terms)
      : k_(terms.t.k),
        count_(terms.rule.count),
        constant_(terms.constant()),
        scratch_(team),
        all_(scratch_.matrix_each<double>(2 * k_, count_)) {
    Pivots<1> chains[kMostNodes / kWide];
    for (Index i = 0; i < k_; i++)
      for (Index n = 0; n < all_.columns; n += kWide)
        terms.factor(chains[n / kWide], i, n, [&](int j, Wide x) { store((j ? steps(i) : diagonals(i)) + n, x); });
    for (Index n = 0; n < all_.columns; n += kWide) {
      const Wide weights = terms.weights(n);
      Wide next = {};
      for (Index i = k_; i-- > 0;) {
        const Wide step = load(steps(i) + n);
        store(diagonals(i) + n, next = weights * load(diagonals(i) + n) + step * step * next);
      }
    }
  }

  void write(const Team& team, Matrix<double> f) const {
    [[maybe_unused]] const FlushSubnormals flush;
    constexpr Index pad = kPad<double>;
    for (Index left = team.rank * pad; left < f.columns; left += team.size * pad) {
      for (Index j = left; j < left + pad; j += kWide) {
        for (Index i = 0; i < left + pad; i++)
          store(f[i] + j, indices_from(j) == double(i) && i < k_ ? broadcast(constant_) : Wide{});
        for (Index n = 0; n < count_ && j < k_; n += pad) add_column_block(f, j, n);
      }
      for (Index i = left; i < left + pad; i++)
        for (Index j = left; j < i; j++) f[i][j] = f[j][i];
      transpose(team.alone(), f.block(0, left, left, pad), f.block(left, 0, pad, left));
    }
    team.barrier();
  }

  // X becomes the power times X, on one thread.
  void multiply(const Team& alone, Matrix<double> x) const {
    [[maybe_unused]] const FlushSubnormals flush;
    Scratch scratch(alone);
    const Matrix<double> given = scratch.matrix<double>(k_, kVectors * kWide),
                         sums = scratch.matrix<double>(k_, kVectors * kWide);
    for (Index left = 0; left < x.columns; left += kVectors * kWide)
      with_constant<kVectors>((x.columns - left) / kWide, [&](auto vectors) {
        for (Index i = 0; i < k_; i++)
          for (Index j = 0; j < vectors * kWide; j += kWide)
            store(given[i] + j, load(x[i] + left + j)), store(sums[i] + j, constant_ * load(given[i] + j));
        for (Index n = 0; n < count_; n += kNodes) add_products<vectors>(given, sums, n);
        for (Index i = 0; i < k_; i++) std::copy_n(sums[i], vectors * kWide, x[i] + left);
      });
  }

 private:
  // So many nodes by so many vectors of columns fill the registers.
  static constexpr int kNodes = kPad<double>, kVectors = 2;

  // The part on and above the diagonal gathers on the way up, and the part below it on the way down.
  template <int Vectors>
  BURES_INLINE void add_products(Matrix<double> given, Matrix<double> sums, Index first) const {
    auto sweep = [&](Index i, Index direction, auto term) BURES_LAMBDA {
      Wide gathered[kNodes][Vectors] = {};
      for (const Index end = i + direction * k_; i != end; i += direction) {
        const double *step = steps(i) + first, *diagonal = diagonals(i) + first;
        Wide x[Vectors], sum[Vectors];
        for (int v = 0; v < Vectors; v++) x[v] = load(given[i] + v * kWide), sum[v] = load(sums[i] + v * kWide);
#pragma GCC unroll 8
        for (int n = 0; n < kNodes; n++)
          for (int v = 0; v < Vectors; v++) term(x[v], step[n], diagonal[n], gathered[n][v], sum[v]);
        for (int v = 0; v < Vectors; v++) store(sums[i] + v * kWide, sum[v]);
      }
    };
    sweep(k_ - 1, -1, [](Wide x, double step, double diagonal, Wide& below, Wide& sum) BURES_LAMBDA {
      sum += below = below * step + x * diagonal;
    });
    sweep(0, 1, [](Wide x, double step, double diagonal, Wide& above, Wide& sum) BURES_LAMBDA {
      sum += above * diagonal, above = (above + x) * step;
    });
  }

  double* steps(Index i) const { return all_[2 * i]; }
  double* diagonals(Index i) const { return all_[2 * i + 1]; }  // of w (T + s)^-1

  BURES_INLINE void add_column_block(Matrix<double> f, Index j, Index first) const {
    constexpr int n = kPad<double>;
    Wide terms[n] = {};
    auto row = [&](Index i, bool has_diagonal) __attribute__((always_inline)) {
      Wide sums[2] = {load(f[i] + j)};
#pragma GCC unroll 8
      for (int node = 0; node < n; node++) {
        terms[node] *= steps(i)[first + node];
        if (has_diagonal)
          terms[node] = indices_from(j) == double(i) ? broadcast(diagonals(i)[first + node]) : terms[node];
        sums[node % 2] += terms[node];
      }
      store(f[i] + j, sums[0] + sums[1]);
    };
    for (Index i = std::min(j + kWide, k_); i-- > j;) row(i, true);
    for (Index i = j; i-- > 0;) row(i, false);
  }

  const Index k_, count_;
  const double constant_;
  Scratch scratch_;
  const Matrix<double> all_;
};

// Solves with T + s for each node, a strip of columns at a time.
template <class T, int Width>
class Solves {
 public:
  Solves(const Team& team, const Terms& terms)
      : k_(terms.t.k),
        count_(terms.rule.count),
        constant_(terms.constant()),
        scratch_(team),
        factors_(scratch_.matrix<T>(count_, (k_ + Width) * kEach + 1)) {
    const Range mine = team.share(count_, kWide);
    Pivots<Width> chains[Width == 1 ? kMostNodes / kWide : 1];
    // The chains of a tridiagonal go side by side, which hides the divisions' latency.
    for (Index first = mine.begin, together = std::size(chains) * kWide; first < mine.end; first += together) {
      chains[0] = {};
      for (Index i = 0; i < k_; i++)
        for (Index n = first; n < std::min(first + together, mine.end); n += kWide)
          terms.factor(chains[(n - first) / kWide], i, n, [&](int j, Wide x) {
            for (Index lane = 0; lane < kWide; lane++) factor(n + lane)[i * kEach + j] = x[lane];
          });
    }
    for (Index n = mine.begin; n < mine.end; n++) {
      factors_[n][0] = terms.weights(n / kWide * kWide)[n % kWide];
      std::fill_n(factors_[n] + 1, Width * kEach, T{0});
    }
    team.barrier();
  }

  // X becomes the power times X.
  void multiply(const Team& team, Matrix<T> x) const {
    sum_strips(team, x, false, [&](Index i, Index j) { return load(x[i] + j); });
  }

  // F = the power.
  void write(const Team& team, Matrix<T> f) const {
    sum_strips(team, f, true, [&](Index i, Index j) { return indices_from(j) == double(i) ? broadcast(1) : Wide{}; });
    mirror(team, f, Half::kLower);
  }

  // Z = the power's derivative along a symmetric G, which is minus the sum of w (T + s)^-1 G (T + s)^-1.
  void derivative(const Team& team, Matrix<T> g, Matrix<T> z) const {
    if (team.size == 1 || k_ > 600) return sum_terms(team, {0, count_}, g, z);
    // While a term fits one core's cache, members take whole terms.
    Scratch scratch(team);
    const Matrix<T> sums = scratch.matrix<T>(team.size * z.rows, k_);
    team.guarded(
        [&] { sum_terms(team.alone(), team.share(count_), g, sums.block(team.rank * z.rows, 0, z.rows, z.columns)); });
    team.barrier();
    const Range mine = is_reflected_alone(k_) ? Range{0, team.leads() * z.rows} : team.share(z.rows);
    for (Index i = mine.begin; i < mine.end; i++)
      for (Index j = 0; j < z.columns; j += kLanes<T>) {
        Vec<T> sum = {};
        for (int member = 0; member < team.size; member++) sum += load(sums[member * z.rows + i] + j);
        store(z[i] + j, sum);
      }
  }

 private:
  // A solve holds the last `Width` rows of its strip in registers.
  static constexpr Index kEach = Width + 1, kVectors = Width == 1 ? 6 : kVectorBytes == 64 ? 3 : 2;
  static constexpr Index kStrip = kVectors * kLanes<T> / kPad<T> * kPad<T>;

  T weight(Index n) const { return factors_[n][0]; }
  T* factor(Index n) const { return factors_[n] + 1 + Width * kEach; }  // zeros lie before it

  template <class Body>
  static void for_strips(const Team& team, Index columns, Body body) {
    for (Index left = team.rank * kStrip; left < columns; left += team.size * kStrip)
      with_constant<kStrip / kLanes<T>>(std::min(kStrip, columns - left) / kLanes<T>,
                                        [&](auto vectors) { body(left, vectors); });
    team.barrier();
  }

  // The power times the matrix of these entries. If `is_lower`, each strip is zero and unwanted above its diagonal.
  template <class Entries>
  void sum_strips(const Team& team, Matrix<T> out, bool is_lower, Entries entries) const {
    [[maybe_unused]] const FlushSubnormals flush;
    Scratch scratch(team);
    const Matrix<T> strips = scratch.matrix_each<T>(3 * out.rows, kStrip);
    auto own = [&](int index) { return strips.block(index * out.rows, 0, out.rows, kStrip); };
    const Matrix<T> given = own(0), strip = own(1), sums = own(2);
    for_strips(team, out.columns, [&](Index left, auto vectors) {
      const Index first = is_lower ? left : 0;
      for (Index i = first; i < out.rows; i++)
        for (Index j = 0; j < vectors * kLanes<T>; j += kLanes<T>) {
          store(given[i] + j, i < k_ ? entries(i, left + j) : Vec<T>{});
          store(sums[i] + j, constant_ * load(given[i] + j));
        }
      for (Index n = 0; n < count_ && !team.interrupted(); n++)
        solve(n, given, strip, vectors, first, first,
              [sums, w = weight(n)](Index i, Index j, Vec<T> x) { store(sums[i] + j, load(sums[i] + j) + w * x); });
      for (Index i = first; i < out.rows; i++) std::copy_n(sums[i], vectors * kLanes<T>, out[i] + left);
    });
  }

  void sum_terms(const Team& team, Range nodes, Matrix<T> g, Matrix<T> z) const {
    [[maybe_unused]] const FlushSubnormals flush;
    constexpr Index lanes = kLanes<T>;
    Scratch scratch(team);
    const Matrix<T> half = scratch.matrix<T>(k_, k_), strip = scratch.matrix_each<T>(g.rows, kStrip);
    for (Index i = k_; i < strip.rows; i++) std::fill_n(strip[i], kStrip, T{0});
    for_strips(team, g.columns, [&](Index left, auto vectors) {
      for (Index i = 0; i < z.rows; i++)
        for (int v = 0; v < vectors; v++) store(z[i] + left + v * lanes, Vec<T>{});
    });
    for (Index n = nodes.begin; n < nodes.end; n++) {
      if (k_ > kBlockRows && team.all_interrupted()) return;
      for_strips(team, g.columns, [&](Index left, auto vectors) {
        solve(n, g.block(0, left, k_, kStrip), strip, vectors, 0, 0,
              [strip](Index i, Index j, Vec<T> x) { store(strip[i] + j, x); });
        transpose(team.alone(), strip.block(0, 0, g.rows, vectors * lanes),
                  half.block(left, 0, vectors * lanes, g.rows));
      });
      for_strips(team, g.columns, [&](Index left, auto vectors) {
        solve(n, half.block(0, left, k_, kStrip), strip, vectors, 0, left,
              [sums = z.block(0, left, k_, kStrip), w = weight(n)](Index i, Index j, Vec<T> x) {
                store(sums[i] + j, load(sums[i] + j) - w * x);
              });
      });
    }
    mirror(team, z, Half::kLower);
  }

  // Calls emit(i, j, x) with the rows from `last` on of (T + s)^-1 times a strip that is zero before row `first`.
  template <class Vectors, class Emit>
  BURES_INLINE void solve(Index n, Matrix<T> from, Matrix<T> strip, Vectors, Index first, Index last, Emit emit) const {
    constexpr Index lanes = kLanes<T>, vectors = Vectors::value;
    const T* const entries = factor(n);
    const Index k = k_;
    Vec<T> x[Width][vectors];
    // Row after row, each from its own entries and the last `Width` rows. The newest of them is added last.
    auto sweep = [&](Index count, auto own, auto step, auto done) __attribute__((always_inline)) {
      std::memset(x, 0, sizeof x);
      for (Index start = 0; start < count; start += Width)
#pragma GCC unroll 8
        for (int slot = 0; slot < Width; slot++) {
          if (start + slot == count) return;
#pragma GCC unroll 8
          for (int back = Width; back > 0; back--) {
            const T times = step(start + slot, back);
#pragma GCC unroll 6
            for (int v = 0; v < vectors; v++)
              x[slot][v] = (back == Width ? own(start + slot, v * lanes) : x[slot][v]) +
                           times * x[(slot + Width - back) % Width][v];
          }
#pragma GCC unroll 6
          for (int v = 0; v < vectors; v++) done(start + slot, v * lanes, x[slot][v]);
        }
    };
    sweep(
        k - first, [=](Index i, Index j) { return load(from[first + i] + j); },
        [=](Index i, int back) { return entries[(first + i - back) * kEach + back]; },
        [=](Index i, Index j, Vec<T> y) { store(strip[first + i] + j, y * entries[(first + i) * kEach]); });
    sweep(
        k - last, [=](Index i, Index j) { return load(strip[k - 1 - i] + j); },
        [=](Index i, int back) { return entries[(k - 1 - i) * kEach + back]; },
        [=](Index i, Index j, Vec<T> y) { emit(k - 1 - i, j, y); });
  }

  const Index k_, count_;
  const double constant_;
  Scratch scratch_;
  const Matrix<T> factors_;  // a row for each node
};

template <class T>
void power_derivative(const Team& team, const Terms& terms, Matrix<T> g, Matrix<T> z) {
  terms.t.with_width([&](auto width) { Solves<T, width>(team, terms).derivative(team, g, z); });
}

// Calls body with the quicker way to the power for this width.
template <class Body>
void with_power(const Team& team, const Terms& terms, Body body) {
  terms.t.width == 1 ? body(TridiagonalPower(team, terms)) : body(Solves<double, kBand>(team, terms));
}

inline void reduced_power(const Team& team, const Terms& terms, Matrix<double> f) {
  with_power(team, terms, [&](const auto& power) { power.write(team, f); });
}

// The first `count` rows times the power in the original basis, with no whole power and nothing shared between members.
// The way back is in `Back`. It only rotates, so it rounds about as much as a result of that type does.
template <class Back = double>
void rows_times_power(const Team& team, const Terms& terms, const Source& rows, Index count, Matrix<double> out) {
  const Index k = terms.t.k, most = round_up(ceil_div(out.rows, team.size), kPad<Back>);
  const Range all = team.share(out.rows, kPad<Back>), mine{all.begin, std::clamp(count, all.begin, all.end)};
  Scratch scratch(team);
  const Matrix<double> x = scratch.matrix_each<double>(k, most).left(all.size());  // this member's rows, as columns
  Matrix<Back> back;
  if constexpr (sizeof(Back) == 8)
    back = x;
  else
    back = scratch.matrix_each<Back>(k, most).left(all.size());
  with_power(team, terms, [&](const auto& power) {
    if (!all.size()) return;
    team.guarded([&] {
      const Team alone = team.alone();
      pack(rows.flipped(), {0, k}, mine, x);
      reflect_columns(alone, terms.t, x, Basis::kReduced);
      power.multiply(alone, x);
      if (sizeof(Back) < 8) pack(source_of(x), {0, k}, {0, mine.size()}, back);
      reflect_columns(alone, terms.t, back, Basis::kOriginal);
      pack(source_of(back).flipped(), {0, mine.size()}, {0, k}, out.block(all.begin, 0, all.size(), out.columns));
    });
  });
}

// F = T^(-1/2) or T^(1/2) in the original basis, for the eigenvalues that `rule` covers.
template <class T>
void original_power(const Team& whole, const Reduced& t, double top, const Rule& rule, bool inverse, Matrix<T> f) {
  whole.narrowed(is_reflected_alone(t.k), [&](const Team& team) {
    if constexpr (sizeof(T) == 8) {
      reduced_power(team, {t, top, rule, inverse}, f);
    } else {
      Scratch scratch(team);
      const Matrix<double> wide = scratch.matrix<double>(t.k, t.k);
      reduced_power(team, {t, top, rule, inverse}, wide);
      pack(team, source_of(wide), t.k, t.k, f);
    }
    return change_basis(team, t, f, Basis::kOriginal), 0;
  });
}

}  // namespace bures
