// `eigenbasis.refreshed`, in place.
constexpr Index PANEL = 2 * LANES;  // reflections that are applied together

// The rows of `a` are reflected in v, whose norm is √2. Several go together, since each waits for
// the sum of its lanes.
template <int Rows> inline void reflect(View a, const Real* v, Index length) {
  Lanes dots[Rows] = {}, t{};
  for (Index j = 0; j < length; j += LANES)
    for (int r = 0; r < Rows; r++) dots[r] += read(a[r] + j, t) * read(v + j, t);
  Real sums[Rows];
  for (int r = 0; r < Rows; r++) sums[r] = sum_of_lanes<LANES>(dots[r]);
  for (Index j = 0; j < length; j += LANES)
    for (int r = 0; r < Rows; r++) write(a[r] + j, read(a[r] + j, t) - sums[r] * read(v + j, t));
}

void reflect(View a, Index rows, const Real* v, Index length) {
  Index i = 0;
  for (; i + 4 <= rows; i += 4) reflect<4>(a.from(i), v, length);
  for (; i < rows; i++) reflect<1>(a.from(i), v, length);
}

// The rows of `a` are reflected in each row of `v`, first to last or the reverse, by two products.
void reflect_all(View a, Index rows, View v, Index length, bool is_reversed) {
  if (!rows) return;
  const View vt = copy(length, PANEL, v.T(), scratch(2, length, PANEL)), small = scratch(3, PANEL + rows, PANEL);
  const View overlaps = Product{v, vt, small, PANEL, length, PANEL}(), w = scratch(4, PANEL, length);
  // Row k of w is v's row k, after the reflections that follow it.
  for (Index n = 0; n < PANEL; n++) {
    const Index k = is_reversed ? n : PANEL - 1 - n, first = is_reversed ? 0 : k + 1;
    copy(1, length, v.from(k), w.from(k));
    Product{overlaps.from(k, first), w.from(first), w.from(k), 1, n, length, -1, 1}();
  }
  Product{Product{a, vt, small.from(PANEL), rows, length, PANEL}(), w, a, rows, PANEL, length, -1, 1}();
}

// Householder's QR of aᵀ, whose rows are padded with zeros. The rows of `q`, which is zero, become
// the columns of Q.
void orthonormalize(View a, View q, Index n) {
  for (Index first = 0; first < n; first += PANEL) {
    const Index stop = std::min(first + PANEL, n), length = whole_lanes(n) - first;
    for (Index k = first; k < stop; k++) {
      const View v = a.from(k, first);
      std::fill(a[k], a[k] + k, 0);
      Totals squares;
      each(length, [=, &squares](Index j, auto t) { t = read(v.data + j, t); squares.add(t * t); });
      const Real norm = std::sqrt(squares.sum()), lead = std::abs(a[k][k]);
      a[k][k] += std::copysign(norm, a[k][k]);
      scale(length, v.data, norm > 0 ? 1 / std::sqrt(norm * (norm + lead)) : 0, v.data);
      reflect(v.from(1), stop - k - 1, v.data, length);
      q[k][k] = 1;
    }
    reflect_all(a.from(stop, first), n - stop, a.from(first, first), length, false);
  }
  for (Index first = (n - 1) / PANEL * PANEL; first >= 0; first -= PANEL) {
    const Index stop = std::min(first + PANEL, n), length = whole_lanes(n) - first;
    reflect_all(q.from(stop, first), n - stop, a.from(first, first), length, true);
    for (Index k = stop - 1; k >= first; k--) reflect(q.from(k, first), stop - k, a[k] + first, length);
  }
}

// Whether rounding has added up, as one vector shows. Only then is the Newton–Schulz step worth its
// two products.
bool is_askew(View basis, Index size, Index n) {
  const View v = scratch(3, 3, size);
  for (Index i = 0; i < size; i++) v[0][i] = i * i % 7 < 2 ? 1 : -1;
  Product{v, basis, v.from(1), 1, size, n}();
  for (Index i = 0; i < size; i++) {
    Totals dot;
    each(n, [=, &dot](Index j, auto t) { dot.add(read(basis[i] + j, t) * read(v[1] + j, t)); });
    v[2][i] = dot.sum() - v[0][i];
  }
  Product{v.from(2), basis, v.from(1), 1, size, n}();
  const Real squares = std::inner_product(v[1], v[1] + n, v[1], Real(0));
  return std::sqrt(squares / n) > 16 * std::numeric_limits<Real>::epsilon();
}

// The next basis of one side. The other side is `other` long, and the momentum's is `many`.
void refresh_side(View covariance, View basis, View exp_avg_sq, View momentum, Index size, Index other, Index many, bool is_left) {
  Index n = size;  // directions that no gradient has reached come last and stay
  while (n && !covariance[n - 1][n - 1]) n--;
  if (!n) return;
  std::vector<Real> values(n), line(n);
  for (Index i = 0; i < n; i++) values[i] = std::max(covariance[i][i], Real(0));
  std::vector<Index> order(n);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Index i, Index j) { return values[i] > values[j]; });
  if (is_left) {
    const View old = copy(n, other, exp_avg_sq, scratch(0, n, other));
    for (Index i = 0; i < n; i++) copy(1, other, old.from(order[i]), exp_avg_sq.from(i));
  }
  for (Index i = 0; !is_left && i < other; i++) {
    std::copy_n(exp_avg_sq[i], n, line.begin());
    for (Index j = 0; j < n; j++) exp_avg_sq[i][j] = line[order[j]];
  }

  const View a = zeros(0, n, n), qt = zeros(1, n, n);
  for (Index i = 0; i < n; i++) {
    scale(n, covariance[order[i]], 1 / (values[order[0]] + TINY), a[i]);
    a[i][order[i]] += SHIFT;
  }
  orthonormalize(a, qt, n);
  const View q = copy(n, n, qt.T(), a), x = scratch(2, size, n);
  Product{qt, Product{covariance, q, x, n, n, n}(), covariance, n, n, n, 1, 0, true}();
  copy(size, n, Product{basis, q, x, size, n, n}(), basis);
  if (is_askew(x, size, n))
    Product{x, Product{x.T(), x, scratch(3, n, n), n, size, n, 1, 0, true}(), basis, size, n, n, -0.5, 1.5}();
  if (is_left) copy(n, many, Product{qt, momentum, scratch(4, n, many), n, n, many}(), momentum);
  else copy(many, n, Product{momentum, q, scratch(4, many, n), many, n, n}(), momentum);
}

extern "C" void refresh(const Block* blocks, Index count, Index threads, const Real* is_due) {
  if (!*is_due) return;
  each_block(blocks, count, threads, [](const Block& x) {
    if (!x.left_basis && !x.right_basis) return;
    // Without its padding, either side's rotation of all elements is one product.
    const Index rows = x.rows, cols = x.cols, tall = rows * x.elements;
    const View padded = {x.momentum, x.padded_cols};
    const View momentum = copy(tall, cols, padded, {scratch(6, 1, tall * cols).data, cols});
    const View by_row = {momentum.data, x.elements * cols};
    if (x.left_basis) refresh_side(x.L(), x.P(), x.V(), by_row, rows, cols, x.elements * cols, true);
    if (x.right_basis) refresh_side(x.R(), x.Q(), x.V(), momentum, cols, rows, tall, false);
    copy(tall, cols, momentum, padded);
  });
}
