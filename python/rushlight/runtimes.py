"""Other runtimes as suspects for `compare`. Each needs its own Python package, which is imported when it is asked for.

The command line carries a copy of this file and runs it in the user's Python, so it imports nothing of rushlight.
"""

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class Runtime:
    """A suspect that can be checked node by node. It takes a model's bytes or path, and gives its outputs in order."""

    description: str
    run_file: Callable[[Path, Feeds], list[Any]]

    def __call__(self, model: bytes | Path, feeds: Feeds) -> list[Any]:
        if isinstance(model, Path):
            return self.run_file(model, feeds)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(model)
            return self.run_file(Path(folder, "model.onnx"), feeds)


def _import(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"{package} is not installed for {sys.executable}; `pip install {package}` adds it"
        ) from None


def _description(name: str, version: str, options: Mapping[str, Any]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in options.items())
    return f"{name} {version}" + (f" ({settings})" if settings else "")


def _choice(option: str, value: Any, choices: Mapping[str, Any]) -> Any:
    if str(value).lower() not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return choices[str(value).lower()]


def _flag(option: str, value: Any) -> bool:
    return bool(_choice(option, value, {"true": True, "false": False, "1": True, "0": False}))


def onnxruntime(
    *, optimization: str = "all", provider: str = "CPUExecutionProvider", threads: int | str = 0, **entries: Any
) -> Runtime:
    """Further options are entries of the session's configuration, such as `session.disable_prepacking`."""
    ort = _import("onnxruntime", "onnxruntime")
    levels = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
    level = getattr(ort.GraphOptimizationLevel, "ORT_" + _choice("optimization", optimization, levels))
    # It would fall back to the CPU, and ignore an entry that it does not know.
    if provider not in ort.get_available_providers():
        raise ValueError(f"provider must be one of {', '.join(ort.get_available_providers())}, not {provider!r}")
    if unknown := [key for key in entries if "." not in key]:
        raise ValueError(
            f"onnxruntime has no option {unknown[0]!r}; "
            "it has optimization, provider, threads and entries such as session.*"
        )

    def run(model: Path, feeds: Feeds) -> list[Any]:
        options = ort.SessionOptions()
        options.graph_optimization_level = level
        options.intra_op_num_threads = int(threads)
        options.log_severity_level = 4
        for key, value in entries.items():
            options.add_session_config_entry(key, str(value))
        content = model.read_bytes()
        if b"ai.onnx.contrib" in content or b"com.microsoft.extensions" in content:
            options.register_custom_ops_library(
                _import("onnxruntime_extensions", "onnxruntime-extensions").get_library_path()
            )
        session = ort.InferenceSession(model, options, providers=[provider])
        return list(session.run(None, {name: _for_onnxruntime(value) for name, value in feeds.items()}))

    settings = {"optimization": optimization, "provider": provider} | ({"threads": threads} if threads else {})
    return Runtime(_description("onnxruntime", ort.__version__, settings | entries), run)


def _for_onnxruntime(value: Any) -> Any:
    """It takes strings only as objects."""
    return value.astype(object) if hasattr(value, "dtype") and value.dtype.kind == "U" else value


def openvino(*, device: str = "CPU", precision: str = "f32", **properties: Any) -> Runtime:
    """`precision` is its INFERENCE_PRECISION_HINT, and "default" leaves that to it. The rest are its properties."""
    ov = _import("openvino", "openvino")
    hint = _choice("precision", precision, {"f32": "f32", "f16": "f16", "bf16": "bf16", "default": None})
    # Otherwise it may quantize activations and caches unasked.
    exact = {"EXECUTION_MODE_HINT": "ACCURACY"} if hint == "f32" else {}
    settings = exact | ({"INFERENCE_PRECISION_HINT": hint} if hint else {}) | properties

    def run(model: Path, feeds: Feeds) -> list[Any]:
        compiled = ov.Core().compile_model(model, device, settings)
        used = {name for port in compiled.inputs for name in port.get_names()}  # It drops inputs that nothing reads.
        results = compiled({name: value for name, value in feeds.items() if name in used})
        return [results[port] for port in compiled.outputs]

    return Runtime(_description("openvino", ov.__version__, {"device": device} | settings), run)


def opencv(*, fusion: bool | str = True, winograd: bool | str = True) -> Runtime:
    cv2 = _import("cv2", "opencv-python-headless")
    settings = {"fusion": _flag("fusion", fusion), "winograd": _flag("winograd", winograd)}

    def run(model: Path, feeds: Feeds) -> list[Any]:
        net = cv2.dnn.readNetFromONNX(str(model))
        net.enableFusion(settings["fusion"])
        net.enableWinograd(settings["winograd"])
        for name, value in feeds.items():
            net.setInput(value, name)
        return list(net.forward(net.getUnconnectedOutLayersNames()))

    return Runtime(_description("opencv", cv2.__version__, settings), run)


def tract() -> Runtime:
    package = _import("tract", "tract")

    def run(model: Path, feeds: Feeds) -> list[Any]:
        loaded = package.onnx().load(str(model))
        inputs = [feeds[loaded.input_name(index)] for index in range(loaded.input_count())]
        # It compiles for the shapes of these inputs, which the declared ones of the outputs may not fit.
        for index, value in enumerate(inputs):
            element = "bool" if value.dtype.kind == "b" else f"{value.dtype.kind}{8 * value.dtype.itemsize}"
            loaded.set_input_fact(index, ",".join([*map(str, value.shape), element]))
        for index in range(loaded.output_count()):
            loaded.set_output_fact(index, None)
        return [value.to_numpy().copy() for value in loaded.into_model().into_runnable().run(inputs)]

    return Runtime(_description("tract", package.version(), {}), run)


BY_NAME: dict[str, Callable[..., Runtime]] = {
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "opencv": opencv,
    "tract": tract,
}

# As a script, its arguments are "describe" or "run", a runtime, and options as KEY=VALUE. Its files lie beside it.
# In the two .npz files, a sequence is KEY/length and KEY/0, KEY/1 and so on, and a map is KEY/keys and KEY/values.


def _gather(key: str, arrays: Feeds) -> Any:
    if f"{key}/keys" in arrays:
        return dict(zip(arrays[f"{key}/keys"].tolist(), arrays[f"{key}/values"].tolist(), strict=True))
    if f"{key}/length" in arrays:
        return [_gather(f"{key}/{index}", arrays) for index in range(int(arrays[f"{key}/length"]))]
    return arrays.get(key)


def _flatten(key: str, value: Any, np: ModuleType) -> dict[str, Any]:
    if isinstance(value, dict):  # Only ZipMap makes maps, and its values are floats.
        return {f"{key}/keys": np.array(list(value)), f"{key}/values": np.array(list(value.values()), np.float32)}
    if isinstance(value, list):
        parts = [_flatten(f"{key}/{index}", item, np) for index, item in enumerate(value)]
        return {f"{key}/length": len(value)} | {name: array for part in parts for name, array in part.items()}
    return {} if value is None else {key: value.astype(str) if value.dtype == object else value}


def _serve(folder: Path, action: str, name: str, *options: str) -> None:
    if malformed := [option for option in options if "=" not in option]:
        raise ValueError(f"{malformed[0]!r} should be KEY=VALUE")
    # In a conda environment, NumPy must come first: a runtime alone may load the system's older C++ library.
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("numpy")
    runtime = BY_NAME[name](**dict(option.split("=", 1) for option in options))
    if action == "describe":
        (folder / "description").write_text(runtime.description, "utf-8")
        return
    np = _import("numpy", "numpy")
    arrays = np.load(folder / "inputs.npz")
    feeds = dict(zip(arrays["names"].tolist(), _gather("inputs", arrays), strict=True))
    np.savez(folder / "outputs.npz", **_flatten("outputs", runtime(folder / "model.onnx", feeds), np))


if __name__ == "__main__":
    try:
        _serve(Path(__file__).parent, *sys.argv[1:])
    except Exception as failure:
        Path(__file__).with_name("error").write_text(str(failure).strip() or repr(failure), "utf-8")
        sys.exit(1)
