// A block and its state, as `__init__.py` lists them. Every field is 8 bytes long.
struct Piece { Index offset, per_element, rows, cols, down, across, top, left; };

struct Block {
  Index elements, rows, cols, padded_rows, padded_cols, piece_count;
  const Piece* pieces;
  // `State`. A side that is not rotated has null pointers.
  Real *exp_avg_sq, *left_covariance, *left_basis, *right_covariance, *right_basis, *momentum;
  // [elements] each: `Coefficients`, `Measures`, and the factor on the direction
  const Real *active, *gain, *momentum_share, *statistics_share, *damping;
  Real *norm, *peak, *slope;
  const Real* factor;
  const Real* mixing;  // [elements, elements], or null

  View V() const { return {exp_avg_sq, padded_cols}; }
  View L() const { return {left_covariance, padded_rows}; }
  View P() const { return {left_basis, padded_rows}; }
  View R() const { return {right_covariance, padded_cols}; }
  View Q() const { return {right_basis, padded_cols}; }
  View M(Index element) const { return {momentum + element * padded_cols, elements * padded_cols}; }

  std::vector<Index> present() const {
    std::vector<Index> found;
    for (Index e = 0; e < elements; e++) if (active[e]) found.push_back(e);
    return found;
  }

  void gather(Real* vector, Index element, View to) const {
    if (piece_count > 1 || pieces->rows * pieces->cols < rows * cols) std::fill(to[0], to[rows], 0);
    for (const Piece* x = pieces; x < pieces + piece_count; x++)
      copy(x->rows, x->cols, {vector + x->offset + element * x->per_element, x->down, x->across}, to.from(x->top, x->left));
  }
  void scatter(View from, Index element, Real* vector) const {
    for (const Piece* x = pieces; x < pieces + piece_count; x++)
      copy(x->rows, x->cols, from.from(x->top, x->left), {vector + x->offset + element * x->per_element, x->down, x->across});
  }
  // f(address, zero) on all of an element's entries where they lie, in vectors where they touch.
  template <class F> void each_entry(Real* vector, Index element, F f) const {
    for (Index k = 0; k < piece_count; k++) {
      Piece x = pieces[k];
      if (x.across != 1 || x.cols == 1) std::swap(x.rows, x.cols), std::swap(x.down, x.across);
      if (x.down == x.cols * x.across) x.cols *= x.rows, x.rows = 1;
      for (Index i = 0; i < x.rows; i++) {
        Real* row = vector + x.offset + element * x.per_element + i * x.down;
        if (x.across == 1) each(x.cols, [&](Index j, auto t) { f(row + j, t); });
        else for (Index j = 0; j < x.cols; j++) f(row + j * x.across, Real{});
      }
    }
  }
};

template <class F> void each_block(const Block* blocks, Index count, Index threads, F f) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index k = 0; k < count; k++) f(blocks[k]);
}
