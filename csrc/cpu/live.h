// The variables of a matrix whose row or column holds anything. A function of the matrix is zero in the others.
#pragma once
#include "cholesky.h"

namespace bures {

class LiveVariables {
 public:
  Index count = 0;

  LiveVariables(const Team& team, Scratch& scratch, const Tensor& matrix) : team_(team), matrix_(matrix) {
    const Index d = matrix.rows;
    while (count < d && diagonal_entry(matrix, count) != 0) count++;
    if (count == d) return;
    columns_ = scratch.array<Index>(d);
    double* entries = scratch.array<double>(round_up(d, kWide));
    count = team.from_leader(team.leads() ? list_live(entries) : 0);
  }

  Tensor gathered(Scratch& scratch) const {
    if (count == matrix_.rows) return matrix_;
    const Tensor part = room(scratch, matrix_);
    for_entries(matrix_, part, [](auto& whole, auto& own) { own = whole; });
    return part;
  }

  // `writer` fills a matrix of the live variables.
  template <class Writer>
  void write(const Tensor& out, Writer writer) const {
    if (count == matrix_.rows) return writer(out);
    Scratch scratch(team_);
    const Tensor part = room(scratch, out);
    fill(team_, out, 0);
    writer(part);
    for_entries(out, part, [](auto& whole, auto& own) { whole = own; });
  }

  // A factor of the live variables becomes one of all.
  void spread(Factor part, Index rank, Factor whole) const {
    fill(team_, whole.rows(whole.d), 0);
    team_.barrier();
    for (Index i = team_.rank; i < whole.d; i += team_.size) {
      whole.pivots[i] = i < rank ? columns_[part.pivots[i]] : -1;
      for (Index j = 0; j < count && i < rank; j++) whole.r[i * whole.d + columns_[j]] = part.r[i * count + j];
    }
    team_.barrier();
  }

  // A row for each live variable becomes one for each variable, in float64.
  void spread_rows(Matrix<double> rows, const Tensor& out) const {
    for_rows(out, [&](Index i, double* row) { std::copy_n(rows[i], out.columns, row); });
  }

  // The same for the rows of the identity.
  void write_selection(const Tensor& out) const {
    for_rows(out, [](Index i, double* row) { row[i] = 1; });
  }

 private:
  // Gives their number. `entries` is room to count what each variable's row and column hold.
  Index list_live(double* entries) const {
    const Index d = matrix_.rows;
    std::fill_n(entries, round_up(d, kWide), 0.0);
    matrix_.visit([&](const auto* data) {
      for (Index i = 0; i < d; i++) {
        const double in_row = sum_wides(d, [&](Index j, auto n) {
          const Wide holds = load_wide(data + i * d + j, n) != 0 ? broadcast(1) : Wide{};
          return store(entries + j, load(entries + j) + holds), holds;
        });
        entries[i] += in_row;
      }
    });
    Index found = 0;
    for (Index j = 0; j < d; j++)
      if (entries[j] > 0) columns_[found++] = j;
    return found;
  }

  Tensor room(Scratch& scratch, const Tensor& like) const {
    return {scratch.array<char>(count * count * (like.is_double ? 8 : 4)), like.is_double, false, count, count};
  }

  template <class Body>
  void for_entries(const Tensor& whole, const Tensor& part, Body body) const {
    const Range mine = team_.share(count);
    whole.visit([&](auto* data) {
      auto* own = static_cast<decltype(data)>(part.data);
      for (Index i = mine.begin; i < mine.end; i++)
        for (Index j = 0; j < count; j++) body(data[columns_[i] * whole.columns + columns_[j]], own[i * count + j]);
    });
    team_.barrier();
  }

  template <class Body>
  void for_rows(const Tensor& out, Body body) const {
    if (columns_) fill(team_, out, 0);
    team_.barrier();
    const Range mine = team_.share(count);
    for (Index i = mine.begin; i < mine.end; i++)
      body(i, static_cast<double*>(out.data) + (columns_ ? columns_[i] : i) * out.columns);
  }

  const Team& team_;
  const Tensor matrix_;
  Index* columns_ = nullptr;  // the live variables
};

}  // namespace bures
