// Roots of a band T, from  x^(-1/2) = (2 / pi) integral of dt / (t^2 + x) = sum of w / (x + s).
// Each term costs O(k) for a trace and O(k^2) for a matrix. The nodes s and weights w are those of Zolotarev's
// best rational approximation, as in Hale, Higham and Trefethen (2008), so their number grows with log(condition).
#pragma once
#include <array>

#include "pivots.h"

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

  explicit Census(const Reduced& t) : t_(t) {
    double squares = 0;
    t.with_any_width([&](auto width) {
      for (Index i = 0; i < t.k; i++) {
        double radius = 0;
        for (Index j = 1; j <= width; j++) {
          radius += std::abs(t.at(i, j)) + (i >= j ? std::abs(t.at(i - j, j)) : 0);
          squares += 2 * t.at(i, j) * t.at(i, j);
        }
        top = std::max(top, t.at(i, 0) + radius), squares += t.at(i, 0) * t.at(i, 0);
      }
    });
    top = std::min(std::sqrt(squares), top);  // in this order, a NaN stays
    if (t.width == 1) return;
    // Longer rows give a looser bound, so lower ones are tried.
    double shifts[kAtOnce], counts[kAtOnce];
    for (int lane = 0; lane < kAtOnce; lane++) shifts[lane] = top * (lane + 1) / kAtOnce;
    count(shifts, counts);
    top = shifts[std::find(counts, counts + kAtOnce - 1, double(t.k)) - counts];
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

  Index below_level(double level) const {
    double shifts[kWide], counts[kWide];
    std::fill_n(shifts, kWide, level);
    return count<1>(shifts, counts), counts[0];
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

  template <int vectors = kAtOnce / kWide>
  void count(const double* shifts, double* out) const {
    Wide negatives[vectors] = {};
    t_.with_any_width([&](auto width) {
      Pivots<width> chains[vectors];
      for (Index i = 0; i < t_.k; i++)
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) {
          const Wide shift = load(shifts + v * kWide), pivot = chains[v].pivot(t_, i, -shift);
          // A pivot of exactly 0 counts too, or a rule could put a node on it.
          negatives[v] += pivot > 0 ? Wide{} : broadcast(1);
          chains[v].advance(1 / (pivot == 0 ? -1e-17 * larger(shift, -shift) : pivot));
        }
    });
    for (int v = 0; v < vectors; v++) store(out + v * kWide, negatives[v]);
  }

  const Reduced t_;
  int counted_ = 0;
  double counts_[round_up(kRungs, kAtOnce)];
};

// The sum of w Tr T (T + s)^-1. That trace is the slope of log det(c T + s) in c, so it follows the pivots.
inline double trace_of_root(const Reduced& t, double top, const Rule& rule) {
  Wide total = {};
  for (Index n = 0; n < rule.count; n += 2 * kWide) {
    const Index second = n + kWide < rule.count ? n + kWide : n;  // two chains hide the divisions' latency
    const Wide shifts[2] = {load(&rule.nodes[n]) * top, load(&rule.nodes[second]) * top};
    Wide traces[2] = {};
    t.with_any_width([&](auto width) {
      Pivots<width, Sloped> chains[2];
      for (Index i = 0; i < t.k; i++)
#pragma GCC unroll 2
        for (int v = 0; v < 2; v++) {
          const Sloped pivot = chains[v].pivot(t, i, shifts[v]);
          const Wide inverse = 1 / pivot.value, term = pivot.slope * inverse;
          traces[v] += term;
          chains[v].advance({inverse, -term * inverse});
        }
    });
    total += traces[0] * load(&rule.weights[n]) + (second > n ? traces[1] * load(&rule.weights[second]) : Wide{});
  }
  return sum_lanes(total) * std::sqrt(top);
}

// NaN unless T is definite.
inline double log_determinant(const Reduced& t) {
  return t.with_width([&](auto width) {
    double sum = 0;
    Pivots<width> chain;
    for (Index i = 0; i < t.k; i++) {
      const Wide pivot = chain.pivot(t, i, Wide{});
      sum += std::log(pivot[0]), chain.advance(1 / pivot);
    }
    return sum;
  });
}

}  // namespace bures
