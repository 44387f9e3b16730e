// `Batched.read`, `direction` and `write` of matrices.py, whose names the functions have.

// From the sums of V along the other axis to the weights that whiten this one.
void whitening_weights(Real* sums, Index n) {
  Totals totals;
  each(n, [=, &totals](Index j, auto t) { totals.add(read(sums + j, t)); });
  each(n, [=, peak = totals.peak() + TINY](Index j, auto t) { write(sums + j, 1 / square_root(read(sums + j, t) / peak + Real(1e-6))); });
}

// `grads` has the rotated gradients of the elements that are present, one under the other.
void observe(const Block& x, View grads, Index present, Real share) {
  const Index rows = x.rows, cols = x.cols;
  const View sums = zeros(4, 2, cols);
  Real *by_row = sums[0], *by_col = sums[1];
  for (Index i = 0; i < rows; i++) {
    Totals totals;
    Real* own = x.V()[i];
    each(cols, [=, &totals, mean = Real(1) / present](Index j, auto squares) {
      for (Index e = 0; e < present; e++) { auto g = read(grads[e * rows + i] + j, squares); squares += g * g; }
      auto v = read(own + j, squares);
      write(own + j, v += share * (squares * mean - v));
      write(by_col + j, read(by_col + j, v) + v);
      totals.add(v);
    });
    by_row[i] = totals.sum();
  }
  if (x.left_basis) {
    whitening_weights(by_col, cols);
    const View z = scratch(1, present * cols, rows);
    for (Index e = 0; e < present; e++) {
      const View own = copy(cols, rows, grads.from(e * rows).T(), z.from(e * cols));
      for (Index j = 0; j < cols; j++) scale(rows, own[j], by_col[j], own[j]);
    }
    Product{z.T(), z, x.L(), rows, present * cols, rows, share / present, 1 - share, true}();
  }
  if (x.right_basis) {
    whitening_weights(by_row, rows);
    const View z = scratch(1, present * rows, cols);
    for (Index e = 0; e < present; e++)
      for (Index i = 0; i < rows; i++) scale(cols, grads[e * rows + i], by_row[i], z[e * rows + i]);
    Product{z.T(), z, x.R(), cols, present * rows, cols, share / present, 1 - share, present * rows > 8}();
  }
}

View whitening(const Block& x, Real damping) {
  const Index cols = whole_lanes(x.cols);
  const View factors = {scratch(2, 1, x.rows * cols).data, cols};
  Lanes *first = (Lanes*)factors[0], *last = (Lanes*)factors[x.rows];
  for (Index i = 1; i <= x.rows; i++) write(factors[i] - LANES, Lanes{});
  copy(x.rows, x.cols, x.V(), factors);
  Totals totals;
  for (Lanes* at = first; at < last; at++) totals.add(*at);
  const Real floor = damping * std::max(std::sqrt(totals.peak()), Real(1e-12));
  for (Lanes* at = first; at < last; at++) *at = square_root(*at) + floor;
  powers(first, last, -2 * POWER);
  return factors;
}

// A rotated gradient becomes Nesterov's momentum, whitened.
void whitened_momentum(const Block& x, Index e, View grad, View factors) {
  const View momentum = x.M(e);
  Totals squares, slope;
  for (Index i = 0; i < x.rows; i++)
    each(x.cols, [=, &squares, &slope, share = x.momentum_share[e]](Index j, auto t) {
      auto g = read(grad[i] + j, t), m = read(momentum[i] + j, t), factor = read(factors[i] + j, t);
      slope.add(g * factor * m);
      write(momentum[i] + j, m += share * (g - m));
      write(grad[i] + j, g = (m + share * (g - m)) * factor);
      squares.add(g * g);
    });
  x.norm[e] = std::sqrt(squares.sum()), x.peak[e] = std::sqrt(squares.peak()), x.slope[e] = slope.sum();
}

void direction_of_block(const Block& x, Real* vector) {
  for (Real* measure : {x.norm, x.peak, x.slope}) std::fill_n(measure, x.elements, 0);
  const std::vector<Index> present = x.present();
  const Index rows = x.rows, cols = x.cols, count = present.size(), tall = count * rows;
  if (!count) return;
  View grads = scratch(0, tall, cols), spare = scratch(3, tall, cols);
  for (Index n = 0; n < count; n++) {
    const Index e = present[n];
    x.gather(vector, e, spare);
    if (x.left_basis) Product{x.P().T(), spare, grads.from(n * rows), rows, rows, cols, x.gain[e]}();
    else scale(rows, cols, spare, x.gain[e], grads.from(n * rows));
  }
  if (x.right_basis) Product{grads, x.Q(), spare, tall, cols, cols}(), std::swap(grads, spare);
  observe(x, grads, count, *std::min_element(x.statistics_share, x.statistics_share + x.elements));
  const View factors = whitening(x, std::accumulate(x.damping, x.damping + x.elements, Real(0)) / x.elements);
  for (Index n = 0; n < count; n++) whitened_momentum(x, present[n], grads.from(n * rows), factors);
  if (x.right_basis) {
    const View back = copy(cols, cols, x.Q().T(), scratch(1, cols, cols));
    Product{grads, back, spare, tall, cols, cols}(), std::swap(grads, spare);
  }
  for (Index n = 0; n < count; n++) {
    const View own = grads.from(n * rows);
    x.scatter(x.left_basis ? Product{x.P(), own, spare, rows, rows, cols}() : own, present[n], vector);
  }
}

void finish_block(const Block& x, Real* vector) {
  if (!x.mixing) {
    for (Index e = 0; e < x.elements; e++)
      x.each_entry(vector, e, [factor = x.factor[e]](Real* at, auto t) { write(at, factor * read(at, t)); });
    return;
  }
  const std::vector<Index> present = x.present();
  const Index count = present.size(), rows = x.rows;
  const View own = zeros(0, count * rows, x.cols), all = scratch(3, x.elements * rows, x.cols);
  const View weights = scratch(2, x.elements, count);
  for (Index n = 0; n < count; n++) {
    x.gather(vector, present[n], own.from(n * rows));
    for (Index e = 0; e < x.elements; e++) weights[e][n] = x.mixing[e * x.elements + present[n]] * x.factor[present[n]];
  }
  const Index length = rows * own.down;
  Product{weights, {own.data, length}, {all.data, length}, x.elements, count, length}();
  for (Index e = 0; e < x.elements; e++) x.scatter(all.from(e * rows), e, vector);
}

extern "C" void norms(const Block* blocks, Index count, Index threads, Real* vector) {
  each_block(blocks, count, threads, [=](const Block& x) {
    for (Index e = 0; e < x.elements; e++) {
      Totals squares;
      x.each_entry(vector, e, [&](Real* at, auto t) { t = read(at, t), squares.add(t * t); });
      x.norm[e] = std::sqrt(squares.sum());
    }
  });
}

extern "C" void direction(const Block* blocks, Index count, Index threads, Real* vector) {
  each_block(blocks, count, threads, [=](const Block& x) { direction_of_block(x, vector); });
}

extern "C" void finish(const Block* blocks, Index count, Index threads, Real* vector) {
  each_block(blocks, count, threads, [=](const Block& x) { finish_block(x, vector); });
}
