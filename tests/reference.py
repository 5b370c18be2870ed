"""Each method stated again in float64 NumPy on one flat vector, sharing no code with the library.

A method here is a function `step(w, grad_fns) -> u` with its state in a closure. `grad_fns` has one
local gradient function for each shard, so that a list of one is the whole batch. A function's
attribute `ascent`, if it has one, is the cheaper gradient that makes the perturbation.
"""

import itertools

import numpy as np
from numpy.linalg import norm


def dual(g, p=2.0):
    if not g.any():
        return g
    if p == np.inf:
        return np.sign(g)
    if p == 1:
        top = abs(g) == abs(g).max()
        return np.sign(g) * top / top.sum()
    q = p / (p - 1)
    return np.sign(g) * abs(g) ** (q - 1) / np.sum(abs(g) ** q) ** (1 / p)


def orthogonal(a, to):
    return a - np.vdot(to, a).real / np.vdot(to, to).real * to if to.any() else a


def calibrated_alpha(angle, age):
    return min(0.75 * abs(np.tan(angle)), 0.5) * min(1.0, np.sqrt(6 / age))


class Ascent:
    """`direction` sees gradients that are already masked; `observe` gets the shards' mean."""

    def __init__(self, p=2.0):
        self.p = p

    def direction(self, g, w, rho, grad_fn):
        return dual(g, self.p)

    def observe(self, g):
        pass

    def after(self, g, g_s, own_rows):
        pass


class Adaptive(Ascent):
    def __init__(self, adapted, eta=0.01):
        self.adapted, self.eta = adapted, eta

    def direction(self, g, w, rho, grad_fn):
        t = np.where(self.adapted, abs(w) + self.eta, 1.0)
        return t * dual(t * g)


class Layerwise(Ascent):
    def __init__(self, layers, max_ratio=np.inf):
        self.layers, self.max_ratio = layers, max_ratio

    def direction(self, g, w, rho, grad_fn):
        d = np.zeros_like(g)
        for layer in self.layers:
            if g[layer].any():
                ratio = min(norm(w[layer]) / norm(g[layer]), self.max_ratio)
                d[layer] = ratio * g[layer] / norm(g)
        return d


class Unnormalized(Ascent):
    def direction(self, g, w, rho, grad_fn):
        return g


class Smoothed(Ascent):
    def __init__(self, theta=0.9):
        self.theta, self.d = theta, None

    def smooth(self, g):
        return g if self.d is None else (1 - self.theta) * self.d + self.theta * g

    def direction(self, g, w, rho, grad_fn):
        return dual(self.smooth(g))

    def observe(self, g):
        self.d = self.smooth(g)


class Friendly(Ascent):
    def __init__(self, sigma=1.0, decay=0.9):
        self.sigma, self.decay, self.m = sigma, decay, None

    def direction(self, g, w, rho, grad_fn):
        return dual(g if self.m is None else g - self.sigma * self.m)

    def observe(self, g):
        self.m = g if self.m is None else self.decay * self.m + (1 - self.decay) * g


class Projected(Ascent):
    def __init__(self, steps=3, step_size=1.0, p=2.0):
        self.steps, self.step_size, self.p = steps, step_size, p

    def direction(self, g, w, rho, grad_fn):
        d = np.zeros_like(g)
        for _ in range(self.steps):
            d = d + self.step_size * dual(grad_fn(w + rho * d), self.p)
            d = d / max(norm(d), 1) if self.p == 2 else d / np.maximum(abs(d), 1)
        return d


class Steered(Ascent):
    """`rho="auto"` around another ascent. Pass it as both `rho` and `ascent`."""

    def __init__(self, inner=None, *, angle=0.6, warmup=128, on_own_rows=False, mask=1.0):
        self.inner, self.angle, self.on_own_rows = inner or Ascent(), angle, on_own_rows
        self.rho, self.last, self.sizes = 0.0, 0, []
        self.longest, self.warmup, self.mask = 0.0, warmup, mask

    def __call__(self, t):
        self.t, self.sizes, self.share = t, [], min(1, (t + 1) / self.warmup)
        return self.share * self.rho

    def direction(self, g, w, rho, grad_fn):
        d = self.inner.direction(g, w, rho, grad_fn)
        length = min(rho * norm(d), self.share * self.longest)
        self.sizes.append([norm(g), norm(d), norm(self.mask * w), length / self.share])
        return d * length / (rho * norm(d) or 1)

    def observe(self, g):
        self.inner.observe(g)

    def after(self, g, g_s, own_rows):
        g_ascent, d, w, length = np.mean(self.sizes, axis=0)
        pairs, whole, slack = (own_rows, g_s, 1.25) if self.on_own_rows else ([(g, g_s)], g, 1)
        a, b, c = np.mean([[norm(x), norm(y), norm(y - x)] for x, y in pairs], axis=0)
        angle = np.arccos(min(1, (a * a + b * b - c * c) / (2 * a * b)))
        widened = min(self.angle * max(1, g_ascent / norm(whole)) ** 0.5, 1.2)
        load = angle / widened + abs(np.log(b / a)) / (3 * self.angle)
        load /= slack * max(self.share, 0.25)
        change = -min(0.5, 0.1 * max(1, self.t - self.last)) * np.log(max(load, 0.01))
        self.rho = np.clip((length or 1e-4 * w) * np.exp(change), 1e-6 * w, 0.25 * w) / d
        self.last, self.longest = self.t, min(2 * self.rho * d, 0.25 * w)


def target_angles(reports):
    """The dial of `rho="held_out"` after each report of two positive losses."""
    angles = []
    for train, held_out in np.divide(reports, reports[0]):
        gap, fall = 0.95 * held_out - train, max(0, 1 - train)
        wanted = min(0.2, max(0, 2 * gap)) + 12 * max(0, gap - fall / 2)
        wanted = max(0.01, min(wanted, 5 * fall, 1.2))
        angles.append(np.mean([wanted, *angles[-1:]]))
    return angles


def at(value, t):
    return float(value(t)) if callable(value) else value


def both_gradients(w, grad_fns, rho, ascent, mask, through=lambda x: (x, 1.0)):
    g = np.mean([f(w) for f in grad_fns], axis=0)
    g_s, own_rows = [], []
    for f in grad_fns:
        a = getattr(f, "ascent", f)
        d = ascent.direction(mask * a(w), w, rho, lambda x, a=a: mask * a(x))
        x, slope = through(w + rho * d)
        g_s.append(slope * f(x))
        own_rows.append((a(w), a(x)))
    ascent.observe(mask * np.mean([getattr(f, "ascent", f)(w) for f in grad_fns], axis=0))
    ascent.after(g, np.mean(g_s, axis=0), own_rows)
    return g, np.mean(g_s, axis=0)


def measures(w, grad_fn, rho):
    """What `metrics` says of one step of SAM. A cheap ascent is measured on its own rows."""
    own = getattr(grad_fn, "ascent", grad_fn)
    top = w + rho * dual(own(w))
    g, g_s = own(w), own(top)
    return {
        "radius": rho,
        "angle": np.arctan2(norm(orthogonal(g_s, g)), g_s @ dual(g)),
        "growth": norm(g_s) / norm(g),
        "relative_radius": rho / norm(w[g != 0]),
        "gradient_norm": norm(g if own is grad_fn else grad_fn(top)),
    }


def sam(rho, *, ascent=None, mask=1.0, start_step=0, rule=lambda g, g_s: g_s):
    ascent, clock = ascent or Ascent(), itertools.count()

    def step(w, grad_fns):
        t = next(clock)
        if t < start_step:
            return np.mean([f(w) for f in grad_fns], axis=0)
        return rule(*both_gradients(w, grad_fns, at(rho, t), ascent, mask))

    return step


def gsam(rho, *, alpha=0.4, **options):
    return sam(rho, rule=lambda g, g_s: g_s - alpha * orthogonal(g, g_s), **options)


def gradient_norm_penalty(rho, *, alpha=0.8, **options):
    return sam(rho, rule=lambda g, g_s: (1 - alpha) * g + alpha * g_s, **options)


def pruned(x, sparsity, among):
    """The pruned weights and their derivative. `among` is an index."""
    places, kept = np.arange(len(x))[among], np.ones(len(x))
    kept[places[np.argsort(abs(x[among]), kind="stable")[: round(sparsity * len(places))]]] = 0
    return kept * x, kept


def rounded(w, bits, axis=None):
    """To the nearest point of the grid, found by trying them all."""
    largest = abs(w).max(axis, keepdims=True)
    grid = largest[..., None] * np.linspace(-1, 1, 2**bits - 1) + 0 * w[..., None]
    return np.take_along_axis(grid, abs(grid - w[..., None]).argmin(-1)[..., None], -1)[..., 0]


def cram(rho, *, compress, ascent=None, mask=1.0, start_step=0):
    """`compress(x, t)` gives the compressed weights and their derivative, entry by entry."""
    ascent, clock = ascent or Ascent(), itertools.count()

    def step(w, grad_fns):
        t = next(clock)
        if t < start_step:
            return np.mean([f(w) for f in grad_fns], axis=0)
        both = both_gradients(w, grad_fns, at(rho, t), ascent, mask, lambda x: compress(x, t))
        return np.mean(both, axis=0)

    return step


def looksam(rho, *, k=5, alpha=0.3, ascent=None, mask=1.0, start_step=0, refresh=None):
    ascent, clock = ascent or Ascent(), itertools.count()
    refresh = refresh or (lambda t: t >= start_step and (t - start_step) % k == 0)
    last = {}

    def step(w, grad_fns):
        t = next(clock)
        if refresh(t):
            g, g_s = both_gradients(w, grad_fns, at(rho, t), ascent, mask)
            cosine = np.vdot(g, g_s).real / (norm(g) * norm(g_s))
            last.update(g_v=orthogonal(g_s, g), angle=np.arccos(min(cosine, 1)), t=t)
            return g_s
        g = np.mean([f(w) for f in grad_fns], axis=0)
        if not last or last["angle"] < 1e-7:
            return g
        age = t - last["t"]
        strength = calibrated_alpha(last["angle"], age) if alpha is None else at(alpha, t)
        return g + strength * norm(g) / norm(last["g_v"]) * last["g_v"]

    step.last = last
    return step


def momentum_sam(rho, *, decay=0.9, mask=1.0):
    """`w` here is the unperturbed point, which `eval_params` returns."""
    clock, last = itertools.count(), {"m": 0.0, "offset": 0.0}

    def step(w, grad_fns):
        g = np.mean([f(w + last["offset"]) for f in grad_fns], axis=0)
        last["m"] = decay * last["m"] + mask * g
        last["offset"] = -at(rho, next(clock)) * dual(last["m"])
        return g

    return step


def plain():
    return lambda w, grad_fns: np.mean([f(w) for f in grad_fns], axis=0)


def train(step, w, grad_fns_by_step, *, learning_rate=0.1, momentum=0.5, weight_decay=0.01):
    """The weights after each step of SGD with momentum and weight decay, fed by `step`."""
    velocity, path = 0.0, []
    for grad_fns in grad_fns_by_step:
        velocity = momentum * velocity + step(w, grad_fns) + weight_decay * w
        w = w - learning_rate * velocity
        path.append(w)
    return np.array(path)
