// What the forward pass leaves of two factors for the backward one, and the transport maps that follow from it.
// In general that is the polar factor P of M = Ra Rb^T, and the map of side a is Ra^+ P Rb. Where G = M^T M is well
// resolved it is G itself, and the maps Rb^T G^(-1/2) Rb and Rb^-1 G^(1/2) Rb^-T take half the operations.
#pragma once
#include "job.h"
#include "solve.h"

namespace bures {

class Meeting {
 public:
  static constexpr Index doubles(Index d, bool keeps) { return 2 * d * (d + 1) + keeps * (1 + Spectrum::doubles(d)); }

  Meeting(Scratch& scratch, Pieces& pieces, Index d, bool keeps) : d_(d) {
    for (int side = 0; side < 2; side++) {
      pivots_[side] = pieces.take(d);
      factors_[side] = {pieces.take(d * d), scratch.array<int32_t>(d), d};
    }
    share_ = keeps ? pieces.take(1) : nullptr;
    memory_ = keeps ? pieces.take(Spectrum::doubles(d)) : nullptr;
  }

  Factor factor(int side) const { return factors_[side]; }

  // |M|_*, for factors with norms of about 1. `first` is Ra^T Ra, if that is at hand.
  double meet(const Team& team, double weight, const Aim& aim, const Source& first) const {
    if (!memory_) return bures::meet(team, factors_[0], factors_[1], weight, aim, turn(), first);
    if (team.leads()) {
      // A state is all float64, so that no change of dtype on the way to backward garbles it.
      for (int side = 0; side < 2; side++) std::copy_n(factors_[side].pivots, d_, pivots_[side]);
      spectrum().depth = 0;
    }
    double* room = is_invertible(factors_[1], aim) ? memory_ : nullptr;
    const double nuclear = bures::meet(team, factors_[0], factors_[1], weight, aim, turn(), first, room);
    if (team.leads()) *share_ = 1 - weight * nuclear;
    return nuclear;
  }

  void restore(const Team& team) const {
    for (int side = 0; side < 2 && team.leads(); side++)
      for (Index i = 0; i < d_; i++) {
        const double pivot = pivots_[side][i];
        factors_[side].pivots[i] = pivot >= 0 && pivot < d_ ? pivot : -1;
      }
    team.barrier();
  }

  Accuracy accuracy(const Aim& aim) const { return aim.accuracy(*share_); }
  bool has_turn() const { return !(spectrum().depth >= 1 && spectrum().depth <= kRungs); }

  // P R for the other side's R, if there is a P.
  Matrix<double> aligned(const Team& team, Scratch& scratch, int side) const {
    return align(team, scratch, turn(), side, factors_[side], factors_[1 - side]);
  }

  // The map from this side to the other, into d x d numbers.
  void transport(const Team& team, int side, const Aim& aim, double* out) const {
    Scratch scratch(team);
    if (has_turn()) return solve(team, factors_[side], source_of(aligned(team, scratch, side)), d_, out);
    const Spectrum g = spectrum();
    const Matrix<double> f = scratch.matrix<double>(d_, d_), map = scratch.matrix<double>(d_, d_);
    original_power(team, g.t, g.top, rule_down_to(g.depth, accuracy(aim)), side == 0, f);
    if (side == 0) {
      const Matrix<double> u = scratch.matrix<double>(d_, d_);
      pack_triangle(team, factors_[1], u);
      Triangle(u, Half::kUpper).sandwich(team, f, map);
      mirror(team, map, Half::kLower);
    } else {
      Substitution(team, scratch, factors_[1]).sandwich(team, f, map);
    }
    reorder(team, source_of(map), places_of(team, scratch, factors_[1]), d_, Matrix<double>{out, d_, d_, d_});
  }

 private:
  Spectrum spectrum() const { return Spectrum::in(memory_, d_); }
  Tensor turn() const { return {memory_ ? memory_ + Spectrum::kHead : nullptr, true, false, d_, d_}; }

  bool is_invertible(Factor factor, const Aim& aim) const {
    bool is_large = factor.rank() == d_;
    for (Index i = 0; i < d_ && is_large; i++) is_large = factor.pivot(i) >= aim.least_pivot;
    return is_large;
  }

  const Index d_;
  Factor factors_[2];
  double *pivots_[2], *share_, *memory_;
};

}  // namespace bures
