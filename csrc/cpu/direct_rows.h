// The distance between two batches and its gradients, by the mathematics of linalg/rows.py, in one call each way.
#pragma once
#include "cross_product.h"
#include "gradient.h"
#include "meeting.h"
#include "refine.h"

namespace bures {

class DirectRows {
 public:
  static constexpr int kInputs = 2;

  static Index state_size(const Job& job, bool keeps_turn = true) {
    const Index statistics = 2 * job.d + job.n + job.m + 2;
    if (job.rows.features) return statistics + Meeting::doubles(job.d, keeps_turn);
    return statistics + keeps_turn * (job.n + job.m + job.n * job.m);
  }

  static double phases(const Job&) { return 4; }
  static double work(const Job& job) {
    const double k = job.rows.features ? job.d : std::min(job.n, job.m);
    return 4 * (job.n + job.m) * job.d * (k + 30) + 16 * k * k * k + 3e5;
  }

  DirectRows(const Team& team, const Job& job, const Operands& operands)
      : team_(team),
        job_(job),
        operands_(operands),
        scratch_(team),
        pieces_(operands.state ? operands.state + 1 : scratch_.array<double>(state_size(job, false))) {
    for (int side = 0; side < 2; side++)
      sides_[side] = {operands.inputs[side], pieces_.take(job.d), pieces_.take(job.height(side)), pieces_.take(1),
                      job.rows.center != 0,  job.rows.eps,        job.rows.weights[side]};
  }

  bool forward() {
    const double overlap = job_.rows.features ? meet_factors() : meet_rows();
    const double a = sides_[0].size(), b = sides_[1].size();
    double value = distance_or_nan(job_, operands_, a * a + b * b, 2 * a * b * overlap);
    if (job_.rows.means) value += between_means();
    if (team_.leads()) set_first(operands_.result, value);
    return !std::isnan(value);
  }

  void backward() {
    if (job_.rows.features) return feature_gradients();
    double* overlaps[2] = {pieces_.take(job_.n), pieces_.take(job_.m)};
    const Tensor p = tall_turn();
    for_gradients([&](int side, const PullBack& pull_back, auto* out) {
      kernel_gradient(team_, pull_back, sides_[side], sides_[1 - side], seen_from(side, p), overlaps[side], out);
    });
  }

 private:
  int longer() const { return job_.n < job_.m; }
  double weight() const { return weight_of(sides_[0].size(), sides_[1].size()); }

  double between_means() const {
    double squares = 0;
    for (Index j = 0; j < job_.d; j++) squares += std::pow(sides_[0].beyond(sides_[1], j), 2);
    return squares;
  }

  double* kept(Index count) { return operands_.state ? pieces_.take(count) : nullptr; }

  // In the kernel expression P is kept with its long side first.
  Tensor tall_turn() { return {kept(job_.n * job_.m), true, false, job_.height(longer()), job_.height(1 - longer())}; }
  Tensor seen_from(int side, Tensor p) const { return p.is_transposed = side != longer(), p; }

  double meet_rows() {
    double* overlaps[2] = {kept(job_.n), kept(job_.m)};
    const Tensor p = tall_turn();
    const Matrix<double> m = cross_product(team_, scratch_, sides_[longer()], sides_[1 - longer()],
                                           !job_.is_double && job_.aim.near == 0, are_worked_apart(team_, job_));
    Cross cross{m, p.rows, p.columns, std::min(p.columns - (job_.rows.center != 0), job_.d), weight()};
    cross.is_graded = false;
    const bool fills = job_.is_double && cross.rank == cross.k - 1 && job_.rows.center;
    const double* nulls[2] = {};
    for (int side = 0; side < 2 && fills; side++) nulls[side] = null_vector(sides_[side]);
    if (fills) fill_null(cross, nulls[longer()], nulls[1 - longer()]);
    const double overlap = turn(team_, cross, job_.aim, p) - cross.added;
    for (int side = 0; side < 2 && p.data && job_.rows.eps != 0; side++) {
      row_overlaps(team_, seen_from(side, p), cross.m.data, cross.m.stride, overlaps[side]);
      for (Index i = 0; fills && team_.leads() && i < job_.height(side); i++)
        overlaps[side][i] -= cross.added * nulls[side][i] * nulls[side][i];
    }
    return overlap;
  }

  // The unit combination of a centred side's unit rows that is zero.
  const double* null_vector(const Batch& x) {
    const Index n = x.values.rows;
    double* v = scratch_.array<double>(n);
    if (team_.leads()) {
      for (Index i = 0; i < n; i++) v[i] = reciprocal_or_zero(x.row_scale(i));
      const double shrink = reciprocal_or_zero(safe_norm(v, n));
      for (Index i = 0; i < n; i++) v[i] *= shrink;
    }
    return team_.barrier(), v;
  }

  // The root of the noise in the zero that centring leaves would be most of a float64 value's error. So M gets an
  // ordinary singular value there. P gains a term too, which the unit rows take to zero.
  void fill_null(Cross& cross, const double* left, const double* right) const {
    double squares = 0;
    for (Index i = 0; i < cross.p; i++) squares += dot(cross.m[i], cross.m[i], cross.k);
    cross.added = std::sqrt(squares / cross.k), cross.rank++;
    team_.barrier();
    const Range mine = team_.share(cross.p);
    for (Index i = mine.begin; i < mine.end; i++)
      for (Index j = 0; j < cross.k; j++) cross.m[i][j] += cross.added * left[i] * right[j];
    team_.barrier();
  }

  double meet_factors() {
    prepare_both(team_, sides_[0], sides_[1], are_worked_apart(team_, job_));
    const Meeting meeting(scratch_, pieces_, job_.d, operands_.state);
    const double narrow = !operands_.state && may_be_narrow(job_.d, job_.aim) ? meet_as<float>(meeting) : std::nan("");
    return std::isnan(narrow) ? meet_as<double>(meeting) : narrow;
  }

  // With the covariances summed as T. NaN if that leaves too few digits.
  template <class T>
  double meet_as(const Meeting& meeting) {
    const Index d = job_.d;
    Scratch scratch(team_);
    const Source first{{d >= kSandwichedFrom ? scratch.array<T>(d * d) : nullptr, sizeof(T) == 8, false, d, d}};
    double* doubts = scratch.array<double>(2);
    bool* is_refined = scratch.array<bool>(2);
    const bool finished = team_.both_sides(are_worked_apart(team_, job_), [&](const Team& team, int side) {
      const Factor factor = meeting.factor(side);
      const auto& rows = job_.rows;
      const Findings found = factor_batch<T>(team, sides_[side], rows.cutoff, factor, side ? Source{} : first);
      const bool is_whole = found.rank == found.live;
      double doubt = sizeof(T) == 8 ? 0 : is_whole && found.rank > 0 ? narrow_doubt(factor, found) : INFINITY;
      const bool refines = rows.least_pivot != 0 && !(is_whole && found.least_pivot >= rows.least_pivot);
      if (refines && !Refinement(team, sides_[side], factor, rows.trusted_pivot, rows.noise).run(rows.cutoff))
        doubt = INFINITY;
      if (team.leads()) doubts[side] = doubt, is_refined[side] = refines;
    });
    if (!finished || !(doubts[0] + doubts[1] <= job_.aim.value_error)) return std::nan("");
    const double nuclear = meeting.meet(team_, weight(), job_.aim, is_refined[0] ? Source{} : first);
    return doubts[0] + doubts[1] <= job_.aim.allowed(1 - weight() * nuclear) ? nuclear : std::nan("");
  }

  // How far float32 sums may move the distance: through the faintest direction, and through a trace that should be 1.
  double narrow_doubt(Factor factor, const Findings& found) const {
    const double trace = dot(factor.r, factor.r, found.rank * factor.d);
    return job_.aim.narrow_sums * factor.pivot(0) / std::sqrt(found.least_pivot) + std::abs(trace - 1) / 2;
  }

  void feature_gradients() {
    const Meeting meeting(scratch_, pieces_, job_.d, true);
    meeting.restore(team_);
    const Tensor transport{scratch_.array<double>(job_.d * job_.d), true, false, job_.d, job_.d};
    for_gradients([&](int side, const PullBack& pull_back, auto* out) {
      meeting.transport(team_, side, job_.aim, static_cast<double*>(transport.data));
      if constexpr (sizeof(*out) == 4)
        if (meeting.accuracy(job_.aim) == kSingle &&
            cancels_little(meeting.factor(side), static_cast<double*>(transport.data)))
          return feature_gradient<float>(team_, pull_back, sides_[side], transport, out);
      feature_gradient(team_, pull_back, sides_[side], transport, out);
    });
  }

  // Whether the terms of each column of X T are near enough to that column of X that float32 can add them up.
  bool cancels_little(Factor factor, const double* transport) {
    const Index d = job_.d;
    Scratch scratch(team_);
    const Matrix<double> sums = scratch.matrix<double>(2 * team_.size, d);
    double *variances = sums[2 * team_.rank], *terms = sums[2 * team_.rank + 1];
    auto add_squares = [&](const double* matrix, auto weight, double* to) {
      std::fill_n(to, sums.columns, 0.0);
      for (Index i = 0; i < d; i++)
        for_wides(d, [&, times = weight(i)](Index j, auto n) {
          const Wide entry = load_wide(matrix + i * d + j, n);
          store(to + j, load(to + j) + entry * entry * times);
        });
    };
    add_squares(factor.r, [](Index) { return 1.0; }, variances);
    add_squares(transport, [&](Index i) { return variances[i]; }, terms);
    return std::equal(terms, terms + d, variances,
                      [&](double term, double variance) { return term <= job_.aim.cancellation * variance; });
  }

  template <class Body>
  void for_gradients(Body body) {
    for (int side = 0; side < 2; side++) {
      if (!operands_.gradients[side].data) continue;
      const PullBack pull_back(sides_[side], sides_[1 - side], element_of(operands_.result, 0), job_.rows.means);
      operands_.gradients[side].visit([&](auto* out) { body(side, pull_back, out); });
    }
  }

  const Team& team_;
  const Job& job_;
  const Operands operands_;
  Scratch scratch_;
  Pieces pieces_;
  Batch sides_[2];
};

}  // namespace bures
