// A block and its state, as `__init__.py` lists them. Every field is 8 bytes long.
constexpr Real TINY = 1e-30, SHIFT = 1e-5, SPREAD_MEMORY = 100, SPIKE = 3, MANY = 16;

struct Piece { Index offset, per_element, rows, cols, down, across, top, left; };

struct Block {
  Index elements, rows, cols, padded_rows, padded_cols, piece_count;
  const Piece* pieces;
  // A side that is not rotated has null pointers.
  Statistic *exp_avg_sq, *left_covariance;
  Basis* left_basis;
  Statistic* right_covariance;
  Basis* right_basis;
  Statistic* momentum;
  // [elements] each
  Real *size, *steps, *squared_steps, *grad_norm, *spread, *momentum_norm, *streak, *scale;
  const Real* neighbours;  // [elements, elements], or null

  Stored<Statistic> V() const { return {exp_avg_sq, rows, cols, padded_cols}; }
  Stored<Statistic> L() const { return {left_covariance, rows, rows, padded_rows}; }
  Stored<Basis> P() const { return {left_basis, rows, rows, padded_rows}; }
  Stored<Statistic> R() const { return {right_covariance, cols, cols, padded_cols}; }
  Stored<Basis> Q() const { return {right_basis, cols, cols, padded_cols}; }
  Stored<Statistic> M(Index element) const { return {momentum + element * padded_cols, rows, cols, elements * padded_cols}; }
  Stored<Statistic> M() const { return {momentum, rows * elements, cols, padded_cols}; }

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

// What a block's elements share, as `Real`. It takes the scratch slots from 6 to 10.
struct Wide {
  View V, L, P, R, Q;
  explicit Wide(const Block& x)
      : V(x.V().widened(6)), L(x.L().widened(7)), P(x.P().widened(8)), R(x.R().widened(9)), Q(x.Q().widened(10)) {}
  void store_statistics(const Block& x) const { x.V().store(V), x.L().store(L), x.R().store(R); }
};
