"""Makes the example models in this folder: a trained classifier, and one model each for If, Loop and Scan."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from sklearn.datasets import load_iris
from sklearn.neural_network import MLPClassifier

HEADER = '<ir_version: 9, opset_import: ["" : 18], producer_name: "rushlight">'

# Sepal length and width and petal length and width, in centimetres, to the species of an iris.
IRIS = """
iris (float[N,4] flowers) => (string[N] species, float[N,3] probabilities) {
  centred = Sub (flowers, mean)
  standard = Div (centred, deviation)
  sums = Gemm (standard, hidden_weights, hidden_bias)
  hidden = Tanh (sums)
  scores = Gemm (hidden, output_weights, output_bias)
  probabilities = Softmax (scores)
  likeliest = ArgMax <axis = 1, keepdims = 0> (scores)
  species = Gather (names, likeliest)
}"""

# Shortens a vector to length 1 if it is longer.
IF = """
limit_length (float[N] x) => (float[N] limited) <float one = {1}> {
  length = ReduceL2 <keepdims = 0> (x)
  too_long = Greater (length, one)
  limited = If (too_long) <
    then_branch = shorten () => (float[N] shorter) { shorter = Div (x, length) },
    else_branch = keep () => (float[N] same) { same = Identity (x) }>
}"""

# Halves an even number, and takes an odd one to 3n + 1, until it is 1.
LOOP = """
collatz (int64 start) => (int64[N] path) <int64 one = {1}, int64 two = {2}, int64 three = {3}> {
  unfinished = Greater (start, one)
  last, path = Loop ("", unfinished, start) <
      body = step (int64 i, bool go, int64 n) => (bool again, int64 next, int64 seen) {
    parity = Mod (n, two)
    is_odd = Equal (parity, one)
    triple = Mul (n, three)
    raised = Add (triple, one)
    half = Div (n, two)
    next = Where (is_odd, raised, half)
    seen = Identity (next)
    again = Greater (next, one)
  }>
}"""

# An exponential moving average, which starts at the first price.
SCAN = """
moving_average (float[N] prices) => (float[N] averages) <int64 zero = {0}, float weight = {0.5}> {
  first = Gather (prices, zero)
  last, averages = Scan (first, prices) <
      num_scan_inputs = 1, body = step (float mean, float price) => (float next, float seen) {
    surprise = Sub (price, mean)
    correction = Mul (surprise, weight)
    next = Add (mean, correction)
    seen = Identity (next)
  }>
}"""


def trained_iris() -> onnx.ModelProto:
    """Trained on R. A. Fisher's iris measurements (1936), as scikit-learn ships them."""
    iris = load_iris()
    mean, deviation = iris.data.mean(axis=0), iris.data.std(axis=0)
    network = MLPClassifier([8], activation="tanh", solver="lbfgs", alpha=0.5, max_iter=1000, random_state=0)
    network.fit((iris.data - mean) / deviation, iris.target)
    weights = {
        "mean": mean,
        "deviation": deviation,
        "hidden_weights": network.coefs_[0],
        "hidden_bias": network.intercepts_[0],
        "output_weights": network.coefs_[1],
        "output_bias": network.intercepts_[1],
    }
    model = onnx.parser.parse_model(HEADER + IRIS)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(iris.target_names.astype(object), "names"))
    return model


def main() -> None:
    models = {"if": IF, "loop": LOOP, "scan": SCAN}
    parsed = {name: onnx.parser.parse_model(HEADER + source) for name, source in models.items()}
    for name, model in {"iris": trained_iris(), **parsed}.items():
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))


if __name__ == "__main__":
    main()
