// The distance between two covariances and its gradients, by the mathematics of linalg/covariance.py.
#pragma once
#include "live.h"
#include "meeting.h"

namespace bures {

class DirectCovariances {
 public:
  static constexpr int kInputs = 2;

  static Index state_size(const Job& job, bool keeps = true) { return 2 + Meeting::doubles(job.d, keeps); }
  static double phases(const Job&) { return 4; }
  static double work(const Job& job) { return 16.0 * job.d * job.d * (job.d + 60) + 3e5; }

  DirectCovariances(const Team& team, const Job& job, const Operands& operands)
      : team_(team),
        job_(job),
        operands_(operands),
        d_(job.d),
        scratch_(team),
        pieces_(operands.state ? operands.state + 1 : scratch_.array<double>(state_size(job, false))),
        sizes_(pieces_.take(2)),
        meeting_(scratch_, pieces_, d_, operands.state) {}

  bool forward() {
    double *traces = scratch_.array<double>(6), *tilts = traces + 2, *shrinks = traces + 4;
    const bool finished = team_.both_sides(are_worked_apart(team_, job_), [&](const Team& team, int side) {
      double tilt = 0, shrink = 0;
      const double trace = factor_side(team, side, tilt, shrink);
      if (team.leads()) traces[side] = trace, tilts[side] = tilt, shrinks[side] = shrink;
    });
    if (!finished || !std::isfinite(traces[0] + traces[1])) return false;
    Source first{shrinks[0] ? operands_.inputs[0] : Tensor{}};
    first.scale = shrinks[0];
    const double weight = job_.gives_maps ? 0 : weight_of(sizes_[0], sizes_[1]);
    const double overlap = meeting_.meet(team_, weight, job_.aim, first);
    const double value = distance_or_nan(job_, operands_, traces[0] + traces[1], 2 * sizes_[0] * sizes_[1] * overlap);
    if (team_.leads() && !job_.gives_maps) set_first(operands_.result, value);
    return !std::isnan(value) && (!job_.gives_maps || keeps_rank(tilts));
  }

  void backward() {
    meeting_.restore(team_);
    const bool apart = operands_.gradients[0].data && operands_.gradients[1].data && are_worked_apart(team_, job_);
    team_.both_sides(apart, [&](const Team& team, int side) {
      if (operands_.gradients[side].data) gradient(team, side);
    });
  }

 private:
  // The trace of what its factor holds, or NaN if it is refused. Rounding can turn its range by about `tilt`.
  // `shrink` takes its symmetric part to R^T R, and is 0 if no number does.
  double factor_side(const Team& team, int side, double& tilt, double& shrink) {
    Scratch scratch(team);
    const LiveVariables live(team, scratch, operands_.inputs[side]);
    const Index n = live.count, least_rank = job_.only_definite ? d_ : 1;
    if (n < least_rank) return std::nan("");
    MatrixInput input(live.gathered(scratch));
    input.had_dead = n < d_;
    if (n < d_ && input.least_variance(job_.rule.faintest) < job_.rule.least_variance) return std::nan("");
    if (job_.only_definite && input.begins_singular(team, job_.rule)) return std::nan("");
    const double trace = input.trace(), gain = 1 / std::sqrt(trace);
    const Factor whole = meeting_.factor(side);
    const Factor factor = n == d_ ? whole : Factor{scratch.array<double>(n * n), scratch.array<int32_t>(n), n};
    Findings found = input.ranked_factor(team, job_.rule, gain, factor);
    if (input.is_indefinite) found = input.nearest_factor(team, job_.rule, gain, factor);
    if (found.rank < least_rank) return std::nan("");
    if (operands_.state) input.grade(team, job_.rule, gain, factor, found.rank);
    if (n < d_) live.spread(factor, found.rank, whole);
    if (team.leads()) sizes_[side] = std::sqrt(trace * input.scale);
    tilt = job_.rule.range_noise / std::sqrt(trace * found.least_pivot);
    shrink = input.is_whole ? reciprocal_or_zero(trace * input.scale) : 0;
    return trace * input.scale * (found.rank < d_ ? dot(factor.r, factor.r, found.rank * n) : 1);
  }

  // Whether M has the lower of the two ranks, with no singular value that the `tilts` could have made. Where both sides
  // are singular it may not, and geometry/turns.py has to measure it.
  bool keeps_rank(const double* tilts) {
    const Index ranks[2] = {meeting_.factor(0).rank(), meeting_.factor(1).rank()}, k = std::min(ranks[0], ranks[1]);
    if (ranks[0] == d_ || ranks[1] == d_) return true;
    const int side = ranks[1] < ranks[0];
    const double noise = tilts[0] / std::sqrt(ranks[1]) + tilts[1] / std::sqrt(ranks[0]);
    Scratch scratch(team_);
    const Source aligned = source_of(meeting_.aligned(team_, scratch, side).block(0, 0, k, d_));
    const Source own{meeting_.factor(side).rows(k)};
    const Matrix<double> h = multiply<double>(team_, scratch, aligned, own.flipped());
    // However rough P is, the symmetric part of P^T M has no eigenvalue above the matching singular value.
    for (Index i = 0; team_.leads() && i < k; i++)
      for (Index j = 0; j <= i; j++) h[i][j] = h[j][i] = (h[i][j] + h[j][i]) / 2 - (i == j) * noise;
    return cholesky(team_, h, {job_.rule.regraded, 0}, {nullptr, scratch.array<int32_t>(k), k}).rank == k;
  }

  void gradient(const Team& team, int side) {
    const Factor own = meeting_.factor(side);
    const Index rank = own.rank();
    const double upstream = element_of(operands_.result, 0), ratio = sizes_[1 - side] / sizes_[side];
    Scratch scratch(team);
    Source w{{scratch.array<double>(d_ * d_), true, false, d_, d_}};
    if (!meeting_.has_turn()) {
      meeting_.transport(team, side, job_.aim, static_cast<double*>(w.data));
      return write_with_twins(team, w, operands_.gradients[side], [&](Index i, Index j, Wide entry, Wide twin) {
        return ((indices_from(j) == double(i) ? broadcast(job_.identity()) : Wide{}) - (entry + twin) * (ratio / 2)) *
               upstream;
      });
    }
    {
      Scratch inner(team);
      const Matrix<double> slope = meeting_.aligned(team, inner, side);
      const Range mine = team.share(rank);
      for (Index i = mine.begin; i < mine.end; i++)
        for_wides(d_, [&](Index j, auto n) {
          store(slope[i] + j, job_.identity() * load_wide(own.r + i * d_ + j, n) - ratio * load(slope[i] + j));
        });
      solve(team, own, source_of(slope), d_, static_cast<double*>(w.data));
    }
    if (rank < d_) {
      // W becomes Pi W - Pi W Pi / 2, and the gradient is that plus its transpose.
      const Index k = std::max<Index>(rank, 1);
      const Cross cross{scratch.matrix<double>(d_, k), d_, k, k, 0};
      const Source basis{{scratch.array<double>(d_ * k), true, false, d_, k}};
      pack(team, Source{own.rows(k)}.flipped(), d_, k, cross.m);
      turn(team, cross, job_.aim, basis);
      const Matrix<double> inside = multiply<double>(team, scratch, basis.flipped(), w);
      const Matrix<double> core = multiply<double>(team, scratch, source_of(inside.block(0, 0, k, d_)), basis);
      product(team, plain(core), transposed_copy(team, scratch, basis).block(0, 0, k, inside.columns), inside,
              {-0.5, 1, inside.data});
      team.barrier();
      w = source_of(multiply<double>(team, scratch, basis, source_of(inside.block(0, 0, k, d_))));
      return write_with_twins(team, w, operands_.gradients[side],
                              [&](Index, Index, Wide entry, Wide twin) { return (entry + twin) * upstream; });
    }
    // Of two twins the one in the larger variable's row is the more accurate, as in `graded_symmetric_part`.
    double* grades = scratch.array<double>(round_up(d_, kWide));
    for (Index j = 0; team.leads() && j < round_up(d_, kWide); j++) {
      auto deviation = [&](int of) { return std::sqrt(std::abs(diagonal_entry(operands_.inputs[of], j))); };
      grades[j] = j < d_ ? deviation(side) * (job_.identity() * deviation(side) + deviation(1 - side)) : 0;
    }
    team.barrier();
    write_with_twins(team, w, operands_.gradients[side], [&](Index i, Index j, Wide entry, Wide twin) {
      const Wide others = load(grades + j);
      const double grade = job_.rule.grade;
      return (grades[i] > grade * others ? entry : others > grade * grades[i] ? twin : (entry + twin) * 0.5) * upstream;
    });
  }

  const Team& team_;
  const Job& job_;
  const Operands operands_;
  const Index d_;
  Scratch scratch_;
  Pieces pieces_;
  double* const sizes_;
  const Meeting meeting_;
};

}  // namespace bures
