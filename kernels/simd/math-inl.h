// Elementary functions, right to a few units in the last place, and for NaN and infinity.
// Coefficients that are not plain fractions are minimax fits for relative error.
// Highway includes this once for each instruction set, after vector-inl.h.

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {

HWY_INLINE Vector truth(hn::Mask<Lanes> mask) { return hn::IfThenElseZero(mask, splat(1)); }

/// The constant term first.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

/// e^x = 2^exponent * (1 + excess)
struct Exponential {
  Vector exponent;
  Vector excess;

  HWY_INLINE explicit Exponential(Vector x) : exponent(hn::Round(hn::Mul(x, splat(1.44269504F)))) {
    // ln 2 in two parts, of which the first multiplies exactly.
    const Vector rest = hn::MulAdd(exponent, splat(2.12194440e-4F), hn::MulAdd(exponent, splat(-0.693359375F), x));
    const Vector square = hn::Mul(rest, rest);
    const Vector low = polynomial(rest, 0.499999982F, 0.166665435F);
    const Vector high = hn::MulAdd(square, splat(0.00138825186F), polynomial(rest, 0.0416672005F, 0.00836654172F));
    excess = hn::MulAdd(hn::MulAdd(high, square, low), square, rest);
  }
};

HWY_INLINE Vector exp(Vector x) {
  const Exponential e(clamp(x, splat(-104), splat(89)));
  return hn::MulByFloorPow2(hn::Add(e.excess, splat(1)), e.exponent);
}

/// For x up to 88.
HWY_INLINE Vector exp_minus_one(Vector x) {
  const Exponential e(clamp(x, splat(-30), splat(88)));
  const Vector power = hn::MulByFloorPow2(splat(1), e.exponent);
  return hn::MulAdd(power, e.excess, hn::Sub(power, splat(1)));
}

HWY_INLINE Vector sigmoid(Vector x) { return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Neg(x)))); }

HWY_INLINE Vector tanh(Vector x) {
  const Vector e = exp_minus_one(hn::Add(x, x));
  return hn::Div(e, hn::Add(e, splat(2)));
}

/// For x >= 0, where erfc(x) / (t exp(-x^2)) is a smooth function of t = 1 / (1 + x / 2).
HWY_INLINE Vector erfc_of_magnitude(Vector x) {
  const Vector t = hn::Div(splat(1), hn::MulAdd(x, splat(0.5F), splat(1)));
  const Vector smooth = polynomial(t, 0.282086422F, 0.282375233F, 0.243104374F, 0.202684193F, -0.0266186728F,
                                   0.278055963F, -0.487189138F, 0.28456927F, -0.059067687F);
  return hn::Mul(hn::Mul(t, smooth), exp(hn::Mul(hn::Neg(x), x)));
}

HWY_INLINE Vector erf(Vector x) {
  const Vector series = polynomial(hn::Mul(x, x), 1.0F, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320);
  const Vector near_zero = hn::Mul(hn::Mul(x, splat(1.12837917F)), series);
  const Vector magnitude = hn::Abs(x);
  return hn::IfThenElse(hn::Lt(magnitude, splat(0.5F)), near_zero,
                        hn::CopySign(hn::Sub(splat(1), erfc_of_magnitude(magnitude)), x));
}

/// Sine or cosine. Highway's are right only for moderate angles, and may round to just above 1.
template <bool kCosine>
HWY_INLINE Vector circular(Vector x) {
  if (hn::AllTrue(kFloats, hn::Lt(hn::Abs(x), splat(100))))
    return clamp(kCosine ? hn::Cos(kFloats, x) : hn::Sin(kFloats, x), splat(-1), splat(1));
  float lanes[kLanes];
  Whole::store(x, lanes);
  for (float& lane : lanes) lane = kCosine ? std::cos(lane) : std::sin(lane);
  return Whole::load(lanes);
}

HWY_INLINE Vector gelu(Vector x) {
  const Vector tail = hn::Mul(erfc_of_magnitude(hn::Mul(hn::Abs(x), splat(0.707106781F))), splat(0.5F));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)));
}

HWY_INLINE Vector gelu_by_tanh(Vector x) {
  return hn::Mul(x, sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), 1.59576912F, 1.59576912F * 0.044715F))));
}

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
