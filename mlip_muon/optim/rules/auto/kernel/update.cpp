// `Auto.update`, one block at a time, so that it stays in the cache. The functions have the names
// of those in `step_size.py`, `direction.py` and `elements.py`. They pass over absent elements.
struct Present {  // an element that has a gradient
  Index e;
  Real norm, clipped, ratio, beta1;
  Real length, peak, momentum_norm;  // of its direction
};

void restart(const Block& x, Index e, const Recipe& recipe) {
  if (x.streak[e] < recipe.patience) return;
  x.steps[e] = x.grad_norm[e] = x.streak[e] = 0;
  x.squared_steps[e] = std::min(x.squared_steps[e], Real(0));
}

void clip(const Block& x, Present& p, const Recipe& recipe) {
  const Real t = x.steps[p.e];
  Real usual = x.grad_norm[p.e] > 0 ? x.grad_norm[p.e] : p.norm;
  if (t == 2) usual = std::min(usual, recipe.jump * p.norm);
  const Real clipped = std::min(p.norm, recipe.clip * usual);
  x.grad_norm[p.e] = usual + (clipped - usual) / std::min(t, recipe.memory);
  p.ratio = (p.norm + TINY) / (usual + TINY), p.clipped = clipped / (x.grad_norm[p.e] + TINY);
}

Real damping(const Block& x, const std::vector<Present>& present, const Recipe& recipe) {
  for (const Present& p : present)
    x.spread[p.e] += (std::min(std::abs(std::log(p.ratio)), SPIKE) - x.spread[p.e]) / std::min(x.steps[p.e], SPREAD_MEMORY);
  Real sum = 0;
  for (Index e = 0; e < x.elements; e++) {
    const Real rise = x.spread[e] / recipe.spread;
    sum += std::clamp(rise * rise * rise, Real(1), recipe.most_damping);
  }
  return recipe.damping * sum / x.elements;
}

Real share_of_size(const Block& x, Index e, Real rate, const Recipe& recipe) {
  const Real share = std::min(x.steps[e] / recipe.warmup, Real(1)) * recipe.step / (1 + recipe.anneal * x.squared_steps[e]);
  x.squared_steps[e] += share * rate * share * rate * (recipe.new_step && x.squared_steps[e] < 0 ? recipe.step / recipe.new_step : 1);
  return share;
}

bool agrees(const Block& x, const Present& p, const Recipe& recipe) {
  const Real old = p.beta1 * x.momentum_norm[p.e], added = (1 - p.beta1) * p.clipped;
  return p.momentum_norm * p.momentum_norm > old * old + added * added + 2 * recipe.agreement * old * added;
}

// From the sums of V along the other axis to the weights that whiten this one.
void whitening_weights(Real* sums, Index n) {
  Totals totals;
  each(n, [=, &totals](Index j, auto t) { totals.add(read(sums + j, t)); });
  each(n, [=, peak = totals.peak() + TINY](Index j, auto t) { write(sums + j, 1 / square_root(read(sums + j, t) / peak + Real(1e-6))); });
}

// `grads` has the rotated gradients of the elements that are present, one under the other.
void observe(const Block& x, const Wide& state, View grads, Index present, Real share) {
  const Index rows = x.rows, cols = x.cols;
  const View sums = zeros(4, 2, cols);
  Real *by_row = sums[0], *by_col = sums[1];
  for (Index i = 0; i < rows; i++) {
    Totals totals;
    Real* own = state.V[i];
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
    Product{z.T(), z, state.L, rows, present * cols, rows, share / present, 1 - share, true}();
  }
  if (x.right_basis) {
    whitening_weights(by_row, rows);
    const View z = scratch(1, present * rows, cols);
    for (Index e = 0; e < present; e++)
      for (Index i = 0; i < rows; i++) scale(cols, grads[e * rows + i], by_row[i], z[e * rows + i]);
    Product{z.T(), z, state.R, cols, present * rows, cols, share / present, 1 - share, present * rows > 8}();
  }
}

View whitening(const Block& x, View exp_avg_sq, Real damping, const Recipe& recipe) {
  const Index cols = whole_lanes(x.cols);
  const View factors = {scratch(2, 1, x.rows * cols).data, cols};
  Lanes *first = (Lanes*)factors[0], *last = (Lanes*)factors[x.rows];
  for (Index i = 1; i <= x.rows; i++) write(factors[i] - LANES, Lanes{});
  copy(x.rows, x.cols, exp_avg_sq, factors);
  Totals totals;
  for (Lanes* at = first; at < last; at++) totals.add(*at);
  const Real floor = damping * std::max(std::sqrt(totals.peak()), Real(1e-12));
  for (Lanes* at = first; at < last; at++) *at = square_root(*at) + floor;
  powers(first, last, -2 * recipe.power);
  return factors;
}

// A rotated gradient becomes Nesterov's momentum, whitened.
void whitened_momentum(const Block& x, Present& p, View grad, View factors) {
  const View momentum = x.M(p.e).widened(11);
  Totals of_update, of_momentum;
  for (Index i = 0; i < x.rows; i++)
    each(x.cols, [=, &of_update, &of_momentum, share = 1 - p.beta1](Index j, auto t) {
      auto g = read(grad[i] + j, t), m = read(momentum[i] + j, t);
      write(momentum[i] + j, m += share * (g - m));
      write(grad[i] + j, g = (m + share * (g - m)) * read(factors[i] + j, t));
      of_update.add(g * g), of_momentum.add(m * m);
    });
  x.M(p.e).store(momentum);
  p.length = std::sqrt(of_update.sum()), p.peak = std::sqrt(of_update.peak());
  p.momentum_norm = std::sqrt(of_momentum.sum());
}

Real sharing(const Block& x, Index present, const Recipe& recipe) {
  const auto [least, most] = std::minmax_element(x.steps, x.steps + x.elements);
  const Index seen = std::count_if(x.steps, x.steps + x.elements, [](Real t) { return t > 0; });
  return recipe.shared && seen >= MANY && *least < *most ? std::sqrt(Real(present)) : 0;
}

// From the steps of those that are present, one under the other, to the steps of all.
void add_shared_step(const Block& x, const std::vector<Present>& present, Real root, const Recipe& recipe, View own, View all) {
  const Index count = present.size(), rows = x.rows, length = rows * own.down;
  const View shared = zeros(1, rows, x.cols), near = scratch(2, x.elements, count);
  for (Index i = 0; root && i < count * rows; i++)
    each(x.cols, [=, to = shared[i % rows], factor = recipe.shared / root](Index j, auto t) {
      write(to + j, read(to + j, t) + factor * read(own[i] + j, t));
    });
  for (Index e = 0; e < x.elements; e++) copy(rows, x.cols, shared, all.from(e * rows));
  for (Index n = 0; root && x.neighbours && n < count; n++)
    for (Index e = 0; e < x.elements; e++) near[e][n] = x.neighbours[e * x.elements + present[n].e];
  if (root && x.neighbours) Product{near, {own.data, length}, {all.data, length}, x.elements, count, length, 1, 1}();
  else for (Index i = 0; i < count * rows; i++)
    each(x.cols, [=, to = all[present[i / rows].e * rows + i % rows]](Index j, auto t) { write(to + j, read(to + j, t) + read(own[i] + j, t)); });
}

void update_block(const Block& x, Real* vector, Real rate, Real momentum, const Recipe& recipe) {
  const Index rows = x.rows, cols = x.cols;
  View grads = scratch(0, x.elements * rows, cols), spare = scratch(3, x.elements * rows, cols);
  std::vector<Present> present;
  for (Index e = 0; e < x.elements; e++) {
    const View own = grads.from(present.size() * rows);
    x.gather(vector, e, own);
    Totals squares;
    for (Index i = 0; i < rows; i++) each(cols, [=, &squares](Index j, auto t) { t = read(own[i] + j, t); squares.add(t * t); });
    if (squares.sum() > 0) present.push_back({e, std::sqrt(squares.sum())});
  }
  const Index count = present.size(), tall = count * rows;
  if (!count) {  // a gradient whose squares vanish need not be zero
    for (Index e = 0; e < x.elements; e++) x.scatter(zeros(0, rows, cols), e, vector);
    return;
  }

  const Wide state(x);
  for (const Present& p : present) restart(x, p.e, recipe), x.steps[p.e]++;
  const Real root = sharing(x, count, recipe), longest = root ? std::pow(momentum, root) : momentum;
  for (Index n = 0; n < count; n++) {
    Present& p = present[n];
    clip(x, p, recipe);
    p.beta1 = std::min(x.steps[p.e] / (x.steps[p.e] + recipe.momentum_warmup), longest);
    const Real gain = p.clipped / (p.norm + TINY);
    if (x.left_basis) Product{state.P.T(), grads.from(n * rows), spare.from(n * rows), rows, rows, cols, gain}();
    else scale(rows, cols, grads.from(n * rows), gain, spare.from(n * rows));
  }
  std::swap(grads, spare);
  if (x.right_basis) Product{grads, state.Q, spare, tall, cols, cols}(), std::swap(grads, spare);
  observe(x, state, grads, count, 1 / std::min(*std::max_element(x.steps, x.steps + x.elements), recipe.memory));
  state.store_statistics(x);
  const View factors = whitening(x, state.V, damping(x, present, recipe), recipe);
  for (Index n = 0; n < count; n++) whitened_momentum(x, present[n], grads.from(n * rows), factors);
  if (x.right_basis) {
    const View back = copy(cols, cols, state.Q.T(), scratch(1, cols, cols));
    Product{grads, back, spare, tall, cols, cols}(), std::swap(grads, spare);
  }
  for (Index n = 0; n < count; n++) {
    const Present& p = present[n];
    const Real length = recipe.reach ? std::max(p.length, p.peak * x.scale[p.e] / recipe.reach) : p.length;
    const Real factor = share_of_size(x, p.e, rate, recipe) * x.size[p.e] * x.scale[p.e] / std::max(length, Real(1e-20));
    if (x.left_basis) Product{state.P, grads.from(n * rows), spare.from(n * rows), rows, rows, cols, factor}();
    else scale(rows, cols, grads.from(n * rows), factor, spare.from(n * rows));
    x.streak[p.e] = agrees(x, p, recipe) && p.ratio > recipe.jump ? x.streak[p.e] + 1 : 0;
    x.momentum_norm[p.e] = p.momentum_norm;
  }

  if (x.elements == 1) return x.scatter(spare, 0, vector);
  add_shared_step(x, present, root, recipe, spare, grads);
  for (Index e = 0; e < x.elements; e++) x.scatter(grads.from(e * rows), e, vector);
}

extern "C" void update(const Block* blocks, Index count, Index threads, Real* vector, const Real* rate, const Real* momentum, const Recipe* recipe) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index k = 0; k < count; k++) update_block(blocks[k], vector, *rate, *momentum, *recipe);
}
