// A block and its state, as `__init__.py` lists them. Every field is 8 bytes long.
constexpr Real TINY = 1e-30, SHIFT = 1e-5, SPREAD_MEMORY = 100, SPIKE = 3, MANY = 16;

struct Piece { Index offset, per_element, rows, cols, down, across, top, left; };

struct Block {
  Index elements, rows, cols, padded_rows, padded_cols, piece_count;
  const Piece* pieces;
  // A side that is not rotated has null pointers.
  Real *exp_avg_sq, *left_covariance, *left_basis, *right_covariance, *right_basis, *momentum;
  // [elements] each
  Real *size, *steps, *squared_steps, *grad_norm, *spread, *momentum_norm, *streak, *scale;
  const Real* neighbours;  // [elements, elements], or null

  View V() const { return {exp_avg_sq, padded_cols}; }
  View L() const { return {left_covariance, padded_rows}; }
  View P() const { return {left_basis, padded_rows}; }
  View R() const { return {right_covariance, padded_cols}; }
  View Q() const { return {right_basis, padded_cols}; }
  View M(Index element) const { return {momentum + element * padded_cols, elements * padded_cols}; }

  void gather(Real* vector, Index element, View to) const {
    if (piece_count > 1 || pieces->rows * pieces->cols < rows * cols) std::fill(to[0], to[rows], 0);
    for (const Piece* x = pieces; x < pieces + piece_count; x++)
      copy(x->rows, x->cols, {vector + x->offset + element * x->per_element, x->down, x->across}, to.from(x->top, x->left));
  }
  void scatter(View from, Index element, Real* vector) const {
    for (const Piece* x = pieces; x < pieces + piece_count; x++)
      copy(x->rows, x->cols, from.from(x->top, x->left), {vector + x->offset + element * x->per_element, x->down, x->across});
  }
};
