// Roots of a tridiagonal T, from  x^(-1/2) = (2 / pi) integral of dt / (t^2 + x) = sum of w / (x + s).
// Each term costs O(k) for a trace and O(k^2) for a matrix. The nodes s and weights w are those of Zolotarev's
// best rational approximation, as in Hale, Higham and Trefethen (2008), so their number grows with log(condition).
#pragma once
#include <array>

#include "tridiagonal.h"

namespace bures {

// Eigenvalues are placed on a ladder: rung j is 4^-j of an upper bound. Rung 26 is float64's rounding.
constexpr int kRungs = 56, kRoundingRung = 26;
inline double rung(int j) { return 1 / double(Index{1} << j) / double(Index{1} << j); }

enum Accuracy { kRough, kSingle, kDouble };

// For x between a rung and 1. Nodes rise, and are padded to whole vectors with weight 0.
struct Rule {
  Index count;
  std::vector<double> nodes, weights;
};

// The midpoint rule in u, for t = sqrt(least) sn(i u) / i with Jacobi's sn of modulus sqrt(least).
inline Rule zolotarev_rule(double least, double error) {
  const double pi = std::acos(-1.0), modulus = std::sqrt(least);
  double mean = 1, geometric = modulus;
  for (int step = 0; step < 12; step++) geometric = std::sqrt(std::exchange(mean, (mean + geometric) / 2) * geometric);
  const Index count = std::ceil(std::log(4 / error) * std::log(16 / least) / (2 * pi * pi));
  const double spacing = pi / 2 / mean / count;
  std::array<double, 5> moduli;  // Landen's, which fall until sn is a sine
  double previous = modulus, stretch = 1;
  for (double& next : moduli) {
    previous = next = std::pow(previous / (1 + std::sqrt(1 - previous * previous)), 2);
    stretch *= 1 + next;
  }
  Rule rule{count, std::vector<double>(round_up(count, kWide), 1), std::vector<double>(round_up(count, kWide), 0)};
  for (Index n = 0; 2 * n < count; n++) {
    double s = std::sinh((n + 0.5) * spacing / stretch);
    for (auto next = moduli.rbegin(); next != moduli.rend(); next++) s = (1 + *next) * s / (1 - *next * s * s);
    const double node = least * s * s, weight = 2 / pi * spacing * modulus * std::sqrt((1 + s * s) * (1 + node));
    rule.nodes[n] = node, rule.weights[n] = weight;
    rule.nodes[count - 1 - n] = least / node, rule.weights[count - 1 - n] = weight * modulus / node;
  }
  return rule;
}

inline const Rule& rule_down_to(int depth, Accuracy accuracy) {
  static const auto rules = [] {
    std::vector<Rule> all;
    for (const double error : {3e-2, 2e-9, 1e-15})
      for (int j = 1; j <= kRungs; j++) all.push_back(zolotarev_rule(rung(j), error));
    return all;
  }();
  return rules[accuracy * kRungs + std::clamp(depth, 1, kRungs) - 1];
}

// How many eigenvalues lie below each rung, from the signs of the pivots of T - rung (Sturm).
class Census {
 public:
  double top = 0;  // at least the largest eigenvalue, and at most three times it

  explicit Census(const Tridiagonal& t) : t_(t) {
    double squares = 0;
    for (Index i = 0; i < t.k; i++) {
      top = std::max(top, t.diagonal[i] + std::abs(t.off[i]) + (i ? std::abs(t.off[i - 1]) : 0));
      squares += t.diagonal[i] * t.diagonal[i] + 2 * t.off[i] * t.off[i];
    }
    top = std::min(std::sqrt(squares), top);  // in this order, a NaN stays
  }

  // Rungs are counted a few vectors at a time, and only as deep as is asked.
  Index below(int j) {
    for (; counted_ < j; counted_ += kAtOnce) {
      double shifts[kAtOnce];
      for (int lane = 0; lane < kAtOnce; lane++) shifts[lane] = top * rung(std::min(counted_ + lane + 1, kRungs));
      count(shifts, counts_ + counted_);
    }
    return j < 1 ? t_.k : Index(counts_[j - 1]);
  }

  // The first rung, up to `deepest`, with at most `null` eigenvalues below it; past `deepest` if there is none.
  int depth(Index null, int deepest) {
    int j = 1;
    while (j <= deepest && below(j) > null) j++;
    return j;
  }

  // The deepest rung, up to `wanted`, whose rule keeps its nodes clear of eigenvalues that rounding made negative.
  int safe_depth(int wanted) {
    if (below(wanted) == 0) return wanted;
    double shifts[kAtOnce], negative[kAtOnce];
    for (int lane = 0; lane < kAtOnce; lane++) shifts[lane] = -top * rule_down_to(wanted - lane, kDouble).nodes[0] / 4;
    count(shifts, negative);
    return wanted - int(std::find(negative, negative + kAtOnce - 1, 0.0) - negative);
  }

 private:
  static constexpr int kAtOnce = 16;

  void count(const double* shifts, double* out) const {
    constexpr int vectors = kAtOnce / kWide;
    Wide carried[vectors] = {}, negatives[vectors] = {};
    for (Index i = 0; i < t_.k; i++) {
      const double coupling = t_.off[i] * t_.off[i] + 1e-290;  // never 0 / 0
#pragma GCC unroll 8
      for (int v = 0; v < vectors; v++) {
        const Wide pivot = t_.diagonal[i] - load(shifts + v * kWide) - carried[v];
        // A pivot of exactly 0 counts too, or a rule could put a node on it.
        negatives[v] += pivot > 0 ? Wide{} : broadcast(1);
        carried[v] = coupling / (pivot == 0 ? broadcast(-1e-290) : pivot);
      }
    }
    for (int v = 0; v < vectors; v++) store(out + v * kWide, negatives[v]);
  }

  const Tridiagonal t_;
  int counted_ = 0;
  double counts_[round_up(kRungs, kAtOnce)];
};

// The sum of w Tr T (T + s)^-1. That trace is the slope of log det(c T + s) in c, so it follows the pivots.
inline double trace_of_root(const Tridiagonal& t, double top, const Rule& rule) {
  Wide total = {};
  for (Index n = 0; n < rule.count; n += 2 * kWide) {
    const Index second = n + kWide < rule.count ? n + kWide : n;  // two chains hide the divisions' latency
    const Wide shifts[2] = {load(&rule.nodes[n]) * top, load(&rule.nodes[second]) * top};
    Wide carried[2] = {}, slope[2] = {}, traces[2] = {};
    for (Index i = 0; i < t.k; i++)
#pragma GCC unroll 2
      for (int v = 0; v < 2; v++) {
        const Wide inverse = 1 / (t.diagonal[i] + shifts[v] - carried[v]), term = (t.diagonal[i] - slope[v]) * inverse;
        traces[v] += term;
        carried[v] = t.off[i] * t.off[i] * inverse;
        slope[v] = carried[v] * (2 - term);
      }
    total += traces[0] * load(&rule.weights[n]) + (second > n ? traces[1] * load(&rule.weights[second]) : Wide{});
  }
  return sum_lanes(total) * std::sqrt(top);
}

// NaN unless T is definite.
inline double log_determinant(const Tridiagonal& t) {
  double sum = 0, carried = 0;
  for (Index i = 0; i < t.k; i++) {
    sum += std::log(t.diagonal[i] - carried);
    carried = t.off[i] * t.off[i] / (t.diagonal[i] - carried);
  }
  return sum;
}

// T + s = L D L^T for every node, with the weights that give the power 1/2 or -1/2. A row holds one step of all nodes.
class Resolvents {
 public:
  // Each member makes its own. The table is small, and sharing the work would pass its cache lines to and fro.
  Resolvents(const Team& team, const Tridiagonal& t, double top, const Rule& rule, bool inverse)
      : k_(t.k), count_(rule.count), scratch_(team), all_(own_table(team)) {
    auto shifts = [&](Index n) { return n < count_ ? load(&rule.nodes[n]) * top : broadcast(top); };
    for (Index n = 0; n < all_.columns; n += kWide) {
      const Wide weight = n < count_ ? load(&rule.weights[n]) * std::sqrt(top) : Wide{};
      // T (T + s)^-1 is I - s (T + s)^-1.
      store(weights() + n, inverse ? weight : -weight * shifts(n));
      store(reciprocals(0) + n, 1 / (t.diagonal[0] + shifts(n)));
    }
    for (Index i = 0; i < k_; i++)
      for (Index n = 0; n < all_.columns; n += kWide) {
        const Wide step = -t.off[i] * load(reciprocals(i) + n);
        store(steps(i) + n, step);
        if (i + 1 < k_) store(reciprocals(i + 1) + n, 1 / (t.diagonal[i + 1] + shifts(n) + step * t.off[i]));
      }
    for (Index i = k_; i-- > 0;)
      for (Index n = 0; n < all_.columns; n += kWide) {
        const Wide step = load(steps(i) + n), next = i + 1 < k_ ? load(diagonals(i + 1) + n) : Wide{};
        store(diagonals(i) + n, load(weights() + n) * load(reciprocals(i) + n) + step * step * next);
      }
    for (Index n = 0; n < count_ && !inverse; n++) constant_ += rule.weights[n] * std::sqrt(top);
  }

  // F = the power of T. Above the diagonal, each entry of (T + s)^-1 is the one below it times a step.
  void power(const Team& team, Matrix<double> f) const {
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

  // Z = the power's derivative along a symmetric G, which is minus the sum of w (T + s)^-1 G (T + s)^-1.
  template <class T>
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
  template <class T>
  static constexpr Index kStrip = 6 * kLanes<T> / kPad<T> * kPad<T>;

  template <class T>
  void sum_terms(const Team& team, Range nodes, Matrix<T> g, Matrix<T> z) const {
    [[maybe_unused]] const FlushSubnormals flush;
    constexpr Index lanes = kLanes<T>, width = kStrip<T>;
    Scratch scratch(team);
    const Matrix<T> half = scratch.matrix<T>(k_, k_), strips = scratch.matrix<T>(team.size * g.rows, width);
    const Matrix<T> strip = strips.block(team.rank * g.rows, 0, g.rows, width);
    for (Index i = k_; i < strip.rows; i++) std::fill_n(strip[i], width, T{0});
    auto for_strips = [&](auto body) {
      for (Index left = team.rank * width; left < g.columns; left += team.size * width)
        with_constant<width / lanes>(std::min(width, g.columns - left) / lanes,
                                     [&](auto vectors) { body(left, vectors); });
      team.barrier();
    };
    for_strips([&](Index left, auto vectors) {
      for (Index i = 0; i < z.rows; i++)
        for (int v = 0; v < vectors; v++) store(z[i] + left + v * lanes, Vec<T>{});
    });
    for (Index n = nodes.begin; n < nodes.end; n++) {
      if (k_ > kBlockRows && team.all_interrupted()) return;
      for_strips([&](Index left, auto vectors) {
        solve(n, g.data + left, g.stride, strip, vectors, 0,
              [&](Index i, Index j, Vec<T> x) { store(strip[i] + j, x); });
        transpose(team.alone(), strip.block(0, 0, g.rows, vectors * lanes),
                  half.block(left, 0, vectors * lanes, g.rows));
      });
      for_strips([&](Index left, auto vectors) {
        const T weight = weights()[n];
        solve(n, half.data + left, half.stride, strip, vectors, left,
              [&](Index i, Index j, Vec<T> x) { store(z[i] + left + j, load(z[i] + left + j) - weight * x); });
      });
    }
    for (Index top = team.rank * width; top + width < z.rows; top += team.size * width) {
      const Index below = z.rows - top - width;
      transpose(team.alone(), z.block(top + width, top, below, width), z.block(top, top + width, width, below));
    }
  }

  Matrix<double> own_table(const Team& team) {
    const Index rows = 3 * k_ + 1;
    const Matrix<double> tables = scratch_.matrix<double>(team.size * rows, count_);
    return tables.block(team.rank * rows, 0, rows, tables.columns);
  }

  double* weights() const { return all_[3 * k_]; }
  double* reciprocals(Index i) const { return all_[3 * i]; }    // of D
  double* steps(Index i) const { return all_[3 * i + 1]; }      // minus L's entry below the diagonal
  double* diagonals(Index i) const { return all_[3 * i + 2]; }  // of w (T + s)^-1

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

  // Calls emit(i, j, x) with the rows from `last` on of (T + s)^-1 times a strip of columns.
  template <class T, class Vectors, class Emit>
  BURES_INLINE void solve(Index n, const T* from, Index stride, Matrix<T> strip, Vectors, Index last, Emit emit) const {
    constexpr Index lanes = kLanes<T>;
    Vec<T> x[Vectors::value] = {};
    T step = 0;
    for (Index i = 0; i < k_; step = steps(i++)[n]) {
      const T reciprocal = reciprocals(i)[n];
#pragma GCC unroll 6
      for (int v = 0; v < Vectors::value; v++) {
        x[v] = load(from + i * stride + v * lanes) + step * x[v];
        store(strip[i] + v * lanes, x[v] * reciprocal);
      }
    }
    for (Index i = k_; i-- > last;) {
      step = steps(i)[n];
#pragma GCC unroll 6
      for (int v = 0; v < Vectors::value; v++) emit(i, v * lanes, x[v] = load(strip[i] + v * lanes) + step * x[v]);
    }
  }

  const Index k_, count_;
  Scratch scratch_;
  const Matrix<double> all_;
  double constant_ = 0;
};

// F = T^(-1/2) or T^(1/2) in the original basis, for the eigenvalues that `rule` covers.
template <class T>
void original_power(const Team& whole, const Tridiagonal& t, double top, const Rule& rule, bool inverse, Matrix<T> f) {
  whole.narrowed(is_reflected_alone(t.k), [&](const Team& team) {
    if constexpr (sizeof(T) == 8) {
      Resolvents(team, t, top, rule, inverse).power(team, f);
    } else {
      Scratch scratch(team);
      const Matrix<double> wide = scratch.matrix<double>(t.k, t.k);
      Resolvents(team, t, top, rule, inverse).power(team, wide);
      pack(team, source_of(wide), t.k, t.k, f);
    }
    return change_basis(team, t, f, Basis::kOriginal), 0;
  });
}

}  // namespace bures
