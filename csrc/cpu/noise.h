// Fixed numbers of either sign, with a variance of about 1.
#pragma once
#include "pack.h"

namespace bures {

class Noise {
 public:
  // The next of them, times scale(row, column).
  template <class Scale>
  Matrix<double> matrix(const Team& team, Scratch& scratch, Index rows, Index columns, Scale scale) {
    const Matrix<double> z = scratch.matrix<double>(rows, columns);
    for (Index i = 0; team.leads() && i < z.rows; i++)
      for (Index j = 0; j < z.columns; j++) z[i][j] = i < rows && j < columns ? next() * scale(i, j) : 0;
    team.barrier();
    return z;
  }

  Matrix<double> matrix(const Team& team, Scratch& scratch, Index rows, Index columns) {
    return matrix(team, scratch, rows, columns, [](Index, Index) { return 1.0; });
  }

 private:
  double next() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return (double(state_ >> 40) / (1 << 24) - 0.5) * 3.5;
  }

  uint64_t state_ = 1;
};

}  // namespace bures
