// What the covariance kernels are given. All arrays are contiguous.
#pragma once

#include "common/base.h"
#include "common/isa.h"

namespace lowshot::covariance {

// One side of each pair: sets of rows [sets, rows, D], or symmetric matrices [sets, D, D].
template <class T>
struct Side {
  const T* data;
  const bool* mask;    // [sets, rows], or null when every row counts
  const Index* index;  // the set of each pair, or null when pair p uses set p
  Index sets;
};

struct Shape {
  int left_rows, right_rows, dimensions;  // no right rows gives the norm of the left matrix
  int rank;                               // m, at most `dimensions`
  bool left_is_matrix;

  // Whether to solve in the span of the rows, which never forms a D x D matrix.
  LOWSHOT_ANYWHERE bool few_rows() const { return !left_is_matrix && Index(left_rows) + right_rows < dimensions; }
  LOWSHOT_ANYWHERE Index factor_width() const { return Index(dimensions) + left_rows + right_rows; }
};

// Each pair's gradient has rank m: row r of a side gets sum_i weight[i][r] * axis[i].
// `factors` is [pairs, m, D + left_rows + right_rows]: the axis, then each side's weights.
template <class T>
struct Forward {
  Shape shape;
  Side<T> left, right;
  Index pairs;
  double matrix_noise;  // eigenvalues below this share of the matrices' size are rounding
  T* values;
  T* factors;
};

template <class T>
struct Backward {
  Shape shape;
  bool for_left;
  const T* factors;
  const T* upstream;          // [pairs]
  const Index* sorted_index;  // this side's index, sorted, or null as in Side
  const Index* order;         // the pair at each sorted position
  Index pairs, sets;
  T* gradient;

  static constexpr int kRowsPerTask = 96;
  LOWSHOT_ANYWHERE int rows() const { return for_left ? shape.left_rows : shape.right_rows; }
  LOWSHOT_ANYWHERE Index tasks() const { return sets * ceil_div(rows(), kRowsPerTask); }
};

// For covariance matrices: rows [count, rows, D], with a mask [count, rows] or none.
struct Sets {
  Index count, rows, dimensions;
  int threads;
};

}  // namespace lowshot::covariance

namespace lowshot {
LOWSHOT_DECLARE_PER_ISA(
    Index covariance_workspace(const covariance::Shape& shape);
    template <class T> void covariance_forward(const covariance::Forward<T>& problem, char* workspace, int workers);
    template <class T> void covariance_backward(const covariance::Backward<T>& problem, int threads);
    template <class T> Index matrix_workspace(const covariance::Sets& sets, bool backward);
    // `centred` gets each set's valid rows less their mean, over the root of their count, and 0 in masked rows.
    template <class T> void matrix_forward(const covariance::Sets& sets, const T* data, const bool* mask, T* centred,
                                           T* out, char* workspace);
    template <class T> void matrix_backward(const covariance::Sets& sets, const T* centred, const bool* mask,
                                            const T* upstream, T* out, char* workspace))
}  // namespace lowshot
