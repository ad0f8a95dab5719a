// A batch's statistics, and the prepared rows that they define. The terms are those of backends/operands.py.
#pragma once
#include <cmath>
#include <limits>

#include "pack.h"

namespace bures {

struct Batch {
  Tensor values;
  double *mean, *norms, *trace;
  bool center;
  double eps;  // zero: rows are not normalised
  double weight;

  Batch entry(Index i) const {
    return {values.entry(i), mean + i * values.columns, norms + i * values.rows, trace + i, center, eps, weight};
  }
  double size() const { return std::sqrt(weight * *trace); }
  double row_scale(Index i) const { return eps == 0 ? 1 : norms[i] == 0 ? 0 : 1 / std::max(norms[i], eps); }

  // Entries of row i from a column on, centred if they are to be, as a function of (j, count).
  template <class S>
  BURES_INLINE auto row(const S* data, Index i, Index column = 0) const {
    const S *first = data + column, *own = first + i * values.columns;
    const double* means = center ? mean + column : nullptr;
    return [=](Index j, auto n)
               BURES_LAMBDA { return means ? centred(own, first, means, j, n) : load_wide(own + j, n); };
  }

  // In one column, this batch's mean less the other's.
  double beyond(const Batch& other, Index j) const {
    return (values.is_double ? element_of(values, j) - element_of(other.values, j) : 0) + (mean[j] - other.mean[j]);
  }
};

inline double reciprocal_or_zero(double x) { return x < std::numeric_limits<double>::min() ? 0 : 1 / x; }

inline Source centred_rows(const Batch& x) { return {x.values, x.values.columns, x.center ? x.mean : nullptr}; }

inline Source unit_rows(const Team& team, Scratch& scratch, const Batch& x) {
  Source rows = centred_rows(x);
  rows.scale = reciprocal_or_zero(std::sqrt(*x.trace));
  if (x.eps == 0) return rows;
  double* scales = scratch.array<double>(x.values.rows);
  const Range mine = team.share(x.values.rows);
  for (Index i = mine.begin; i < mine.end; i++) scales[i] = x.row_scale(i);
  team.barrier();
  rows.scales = scales;
  return rows;
}

// The largest magnitude, or NaN if any value is not finite.
template <class Element>
double peak_of(Index count, Element element) {
  Wide peak = {}, poison = {};
  for_wides(count, [&](Index j, auto n) {
    const Wide v = element(j, n);
    peak = larger(larger(v, -v), peak);
    poison += v * 0;
  });
  return max_lanes(peak)[0] + sum_lanes(poison);
}

// The Euclidean norm of element(j, count) over [0, count), whose squares may leave float64's range.
template <class Element>
BURES_INLINE double safe_norm(Index count, Element element) {
  auto scaled = [&](double scale) {
    return std::sqrt(sum_wides(count, [&](Index j, auto n) {
      const Wide v = element(j, n) * scale;
      return v * v;
    }));
  };
  const double norm = scaled(1);
  if (norm > 1e-140 && norm < 1e140) return norm;
  const double peak = peak_of(count, element);
  return peak * scaled(reciprocal_or_zero(peak));
}

template <class S>
double safe_norm(const S* values, Index count) {
  return safe_norm(count, [&](Index j, auto n) { return load_wide(values + j, n); });
}

// Adds (row - first) over `rows` to `sums`, four rows at a time. Taking the first row off makes equal rows exact.
template <class S>
void add_rows(const S* data, Index d, Index width, Range rows, double* sums) {
  Index i = rows.begin;
  for (; i + 4 <= rows.end; i += 4)
    for_wides(width, [&](Index j, auto n) {
      const Wide first = load_wide(data + j, n);
      auto term = [&](Index row) { return load_wide(data + (i + row) * d + j, n) - first; };
      store(sums + j, load(sums + j) + ((term(0) + term(1)) + (term(2) + term(3))));
    });
  for (; i < rows.end; i++)
    for_wides(width, [&](Index j, auto n) {
      store(sums + j, load(sums + j) + (load_wide(data + i * d + j, n) - load_wide(data + j, n)));
    });
}

inline void sum_trace(const Batch& x) {
  *x.trace = sum_wides(x.values.rows, [&](Index i, auto count) {
    const Wide norm = load_wide(x.norms + i, count);
    const Wide length = x.eps == 0 ? norm : norm / (norm < x.eps ? Wide{} + x.eps : norm);
    return length * length;
  });
}

inline void prepare(const Team& team, const Batch& x) {
  const Index n = x.values.rows, d = x.values.columns, padded = round_up(d, 8);
  const Range rows = team.share(n), columns = team.share(d, 8);
  x.values.visit([&](const auto* data) {
    if (x.center) {
      Scratch scratch(team);
      double* sums = scratch.array<double>(team.size * padded);
      std::fill_n(sums + team.rank * padded, padded, 0.0);
      add_rows(data, d, d, rows, sums + team.rank * padded);
      team.barrier();
      for (int member = 1; member < team.size; member++)
        for (Index j = columns.begin; j < columns.end; j++) sums[j] += sums[member * padded + j];
      for (Index j = columns.begin; j < columns.end; j++) x.mean[j] = (x.values.is_double ? 0 : data[j]) + sums[j] / n;
    } else {
      std::fill(x.mean + columns.begin, x.mean + columns.end, 0.0);
      team.barrier();
    }
    // Backwards, since the last rows are still in cache.
    for (Index i = rows.end; i-- > rows.begin;) x.norms[i] = safe_norm(d, x.row(data, i));
  });
  team.barrier();
  if (team.leads()) sum_trace(x);
}

inline void prepare_both(const Team& team, const Batch& x, const Batch& y, bool apart) {
  if (!team.both_sides(apart, [&](const Team& workers, int side) { prepare(workers, side ? y : x); }))
    throw std::bad_alloc();
}

// `prepare` for a few columns of float32 rows: it writes their means, and adds their part of each row's square.
template <Index Most>
void prepare_columns(const Batch& x, Range columns, double* squares) {
  const Index n = x.values.rows, d = x.values.columns, width = columns.size();
  const float* data = static_cast<const float*>(x.values.data) + columns.begin;
  alignas(64) double mean[Most] = {};
  if (x.center) add_rows(data, d, width, {0, n}, mean);
  for (Index j = 0; j < width; j++) x.mean[columns.begin + j] = mean[j] = x.center ? data[j] + mean[j] / n : 0;
  for (Index i = n; i-- > 0;)
    squares[i] += sum_wides(width, [&](Index j, auto count) {
      const Wide entries = centred(data + i * d, data, mean, j, count);
      return entries * entries;
    });
}

}  // namespace bures
