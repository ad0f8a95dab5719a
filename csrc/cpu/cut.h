// Powers of the upper part of a band T's spectrum, with zero in place of the rest.
// The step at a gap is (1 + y (y^2)^(-1/2)) / 2, for y the distance from its middle. By quadrature.h that is a rational
// function with poles z above the gap. Its product with a rational g is the same sum over z, weighted by g(z): the
// poles of g lie where the step is zero. So a term again costs O(k^2), and no eigenvector is needed.
#pragma once
#include "powers.h"

namespace bures {

// No eigenvalue is nearer to the middle than `half`.
struct Gap {
  double middle, half;
};

// How many eigenvalues lie below any level.
class Counts {
 public:
  explicit Counts(const Reduced& t) : k_(t.k), fresh_(t) {}

  Index below(double level) const { return fresh_.below_level(level); }

  // Below a share of the largest, which is found to half a percent if that matters.
  Index below_share(double share) const {
    double high = fresh_.top, low = high / 4;
    while (low > 0 && high > 1.005 * low && below(share * low) != below(share * high))
      (below((low + high) / 2) < k_ ? low : high) = (low + high) / 2;
    return below(share * high);
  }

  // Whether a bound on the norm of the negative ones, which is about twice too large, is within the limit.
  bool has_negatives_within(double limit) const {
    double squares = 0, level = limit;
    if (below(-limit) > 0) return false;
    Index beyond = 0;
    for (; squares <= limit * limit && squares + (k_ - beyond) * level * level > limit * limit; level /= 2) {
      const Index further = std::exchange(beyond, below(-level / 2));
      squares += (beyond - further) * level * level;
    }
    return squares <= limit * limit;
  }

  // The gap above the lowest `null`, if the next lies between `least` and four times that. Where they are too close to
  // be told apart, its width is 0.
  Gap gap_above(Index null, double least) const {
    constexpr int kHalvings = 16;
    double inside = least, above = 4 * least;
    for (int step = 0; below(inside) < null; step++) {
      if (step == kHalvings) return {};
      (below((inside + above) / 2) <= null ? inside : above) = (inside + above) / 2;
    }
    double half = inside * 3 / 8;
    for (int step = 0; step < kHalvings; step++, half /= 2)
      for (const double side : {-half, half})
        if (below(inside + 2 * side) == null) return {inside + side, half};
    return {};
  }

 private:
  const Index k_;
  const Census fresh_;
};

class Cut {
 public:
  // `top` bounds the eigenvalues' magnitudes, and `roots` covers those above the gap.
  Cut(const Reduced& t, double top, Gap gap, const Rule& roots, Accuracy accuracy)
      : t_(t),
        top_(top),
        middle_(gap.middle),
        reach_(top * (1 + roots.nodes[roots.count - 1])),
        roots_(roots),
        step_(rule_down_to(-std::max(std::ilogb(gap.half / reach_), -kRungs), accuracy)) {}

  // F = the power halves / 2 in the reduced basis, for `halves` from -3 to 2.
  void power(const Team& team, int halves, Matrix<double> f) const {
    team.narrowed(t_.k < kCutByTeam, [&](const Team& workers) {
      return t_.with_width([&](auto width) { write<width>(workers, halves, f); }), 0;
    });
  }

 private:
  // Its barriers come every few rows, which only a large matrix pays for.
  static constexpr Index kCutByTeam = 512;

  struct Complex {
    Wide re, im;
    BURES_INLINE Complex(Wide real = Wide{}, Wide imaginary = Wide{}) : re(real), im(imaginary) {}
    BURES_INLINE Complex operator*(const Complex& b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
    BURES_INLINE Complex operator*(double b) const { return {re * b, im * b}; }
    BURES_INLINE Complex operator+(const Complex& b) const { return {re + b.re, im + b.im}; }
    BURES_INLINE Complex operator-(const Complex& b) const { return {re - b.re, im - b.im}; }
    BURES_INLINE Complex inverse() const {
      const Wide shrink = 1 / (re * re + im * im);
      return {re * shrink, -im * shrink};
    }
  };

  // `Width` entries of a column of a weighted (T - z)^-1, for a vector of poles. Above the diagonal, each entry is a
  // sum of those below it times the steps -L[i + 1..., i] of T - z = L D L^T (Takahashi).
  template <int Width>
  struct Window {
    Complex entries[Width];

    BURES_INLINE Complex dot(const Window& other) const {
      Wide sums[4] = {};
      for (int m = Width; m-- > 0;) {
        const Complex &a = entries[m], &b = other.entries[m];
        sums[0] += a.re * b.re, sums[1] += a.im * b.im, sums[2] += a.re * b.im, sums[3] += a.im * b.re;
      }
      return {sums[0] - sums[1], sums[2] + sums[3]};
    }
    BURES_INLINE Complex climb(const Window& steps) {
      const Complex above = dot(steps);
      for (int m = Width; --m > 0;) entries[m] = entries[m - 1];
      return entries[0] = above;
    }
  };

  template <int Width>
  struct Row {
    Window<Width> steps, diagonal;  // the second begins at [i, i]
  };

  Index vectors() const { return ceil_div(step_.count, kWide); }

  // Goes up a block of rows at a time. Right of the block they are linear in the windows below it, which makes the sum
  // over the poles one product.
  template <int Width>
  void write(const Team& team, int halves, Matrix<double> f) const {
    [[maybe_unused]] const FlushSubnormals flush;
    constexpr Index height = Width == 1 ? 16 : 48;
    const Index k = t_.k, count = vectors(), depth = count * Width * 2 * kWide;
    Scratch scratch(team);
    Row<Width>* table = scratch.array<Row<Width>>(count * k);
    const Matrix<double> below = scratch.matrix<double>(k, depth), weights = scratch.matrix<double>(height, depth);
    const Matrix<double> flipped = scratch.matrix<double>(depth, height);
    auto windows = [](Matrix<double> m, Index row) { return reinterpret_cast<Window<Width>*>(m[row]); };
    for (Index v = team.rank; v < count; v += team.size) tabulate(halves, table + v * k, v * kWide);
    for (Index j = k; team.leads() && j < f.rows; j++)
      std::fill_n(below[j], depth, 0.0), std::fill_n(f[j], f.columns, 0.0);
    team.barrier();
    const double constant = constant_term(halves);
    for (Index top = (k - 1) / height * height; top >= 0; top -= height) {
      const Index end = std::min(top + height, k), rest = f.rows - end;
      if (k > kBlockRows && team.all_interrupted()) return;
      if (end < k) {
        for (Index task = team.rank; task < count * Width; task += team.size) {
          const Index v = task / Width, m = task % Width;
          Window<Width> unit;
          unit.entries[m] = broadcast(1);
          for (Index i = end; i-- > top;) windows(weights, i - top)[v].entries[m] = unit.climb(table[v * k + i].steps);
        }
        team.barrier();
        transpose(team, weights, flipped);
        // The real part of a product takes that of the imaginary parts off.
        for (Index row = team.rank; row < depth; row += team.size)
          for (Index i = 0; i < height && row / kWide % 2; i++) flipped[row][i] *= -1;
        team.barrier();
        product(team, plain(below).at(end, 0), flipped, f.block(end, top, rest, height));
        team.barrier();
        const Range mine = team.share(k - end);
        for (Index j = end + mine.begin; j < end + mine.end; j++)
          for (Index v = 0; v < count; v++) {
            const Window<Width> old = windows(below, j)[v];
            for (int m = 0; m < Width; m++) windows(below, j)[v].entries[m] = old.dot(windows(weights, m)[v]);
          }
      }
      for (Index j = top + team.rank; j < end; j += team.size) {
        Wide sums[height] = {};
        for (Index v = 0; v < count; v++) {
          Window<Width> window = table[v * k + j].diagonal;
          sums[j - top] += window.entries[0].re;
          for (Index i = j; i-- > top;) sums[i - top] += window.climb(table[v * k + i].steps).re;
          windows(below, j)[v] = window;
        }
        for (Index i = top; i <= j; i++) f[j][i] = sum_lanes(sums[i - top]);
      }
      team.barrier();
    }
    for (Index j = team.rank; j < k; j += team.size) {
      f[j][j] += constant;
      for (Index up = 0; halves == 2 && up <= std::min<Index>(Width, j); up++) f[j][j - up] += t_.at(j - up, up) / 2;
    }
    team.barrier();
    for (Index i = 0; team.leads() && i < f.rows; i++)
      for (Index j = i / kPad<double> * kPad<double>; j < i; j++) f[j][i] = f[i][j];
    mirror(team, f, Half::kLower);
  }

  // Half of what the power, or the step, tends to far from every pole.
  double constant_term(int halves) const {
    auto total = [](const Rule& rule) { return std::accumulate(rule.weights.begin(), rule.weights.end(), 0.0); };
    return (halves == 2 ? total(step_) * reach_ : halves == 1 ? total(roots_) * std::sqrt(top_) : halves == 0) / 2;
  }

  Complex power_at(int halves, Complex z) const {
    Complex value{broadcast(halves % 2 == 0)};
    for (Index n = 0; n < roots_.count && halves % 2; n++)
      value = value + (z + broadcast(roots_.nodes[n] * top_)).inverse() * (roots_.weights[n] * std::sqrt(top_));
    return halves > 0 ? value * z : halves < -1 ? value * z.inverse() : value;
  }

  template <int Width>
  void tabulate(int halves, Row<Width>* rows, Index n) const {
    const Complex z{broadcast(middle_), root_of(load(&step_.nodes[n])) * reach_};
    const Complex weight = power_at(halves, z) * load(&step_.weights[n]) * (reach_ / 2);
    Pivots<Width, Complex> chain;
    for (Index i = 0; i < t_.k; i++) {
      const Complex reciprocal = (chain.pivot(t_, i, Wide{}) - z).inverse();
      for (int m = 0; m < Width; m++) rows[i].steps.entries[m] = chain.row[m + 1] * reciprocal * -1;
      rows[i].diagonal.entries[0] = weight * reciprocal;
      chain.advance(reciprocal);
    }
    Window<Width> columns[Width] = {};  // the last few, each from the row below on
    for (Index i = t_.k; i-- > 0;) {
      Window<Width> beside, &own = rows[i].diagonal;
      for (int m = 0; m < Width; m++) beside.entries[m] = columns[(i + 1 + m) % Width].climb(rows[i].steps);
      own.entries[0] = own.entries[0] + beside.dot(rows[i].steps);
      std::copy_n(beside.entries, Width - 1, own.entries + 1);
      columns[i % Width] = own;
    }
  }

  const Reduced t_;
  const double top_, middle_, reach_;
  const Rule &roots_, &step_;
};

}  // namespace bures
