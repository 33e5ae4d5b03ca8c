"""Runs model.onnx on its test data, and exits with 1 while the fault is there.

Needs numpy, onnx and onnxruntime. case.json says what was found, and names the provider.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

here = Path(__file__).parent
case = json.loads((here / "case.json").read_text(encoding="utf-8"))
provider, settings = case["provider"], case["provider_options"]
devices = []
if provider not in ort.get_available_providers() and Path(case["provider_library"]).is_file():
    ort.register_execution_provider_library(provider, case["provider_library"])
    kind = settings.pop("device_type", "").upper()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    devices = [device for device in devices if kind in ("", device.device.type.name)]
    devices.sort(key=lambda device: device.device.type.name == "CPU")
if not devices and provider not in ort.get_available_providers():
    print(f"this ONNX Runtime has no {provider}", file=sys.stderr)
    sys.exit(2)


def open_session(optimize):
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in case["custom_ops"]:
        options.register_custom_ops_library(library)
    if devices:
        options.add_provider_for_devices([devices[int(settings.get("device_id", 0))]], settings)
    chosen = None if devices else [(provider, settings)]
    session = ort.InferenceSession(here / "model.onnx", options, chosen, enable_fallback=False)
    if provider not in session.get_providers():
        print(f"{provider} did not start", file=sys.stderr)
        sys.exit(2)
    return session


def read_feeds(call):
    inputs = [onnx.load_tensor(path) for path in here.glob(f"test_data_set_{call}/input_*.pb")]
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in inputs}


def error(optimize):
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(here / "test_data_set_0/output_0.pb"))
    actual = open_session(optimize).run(None, read_feeds(0))[0].astype(float)
    wanted = expected.astype(float)
    if actual.shape != wanted.shape:
        return np.inf
    # Attention masks may be filled with any very low number.
    differs = (actual != wanted) & ~((actual <= -5e3) & (wanted <= -5e3))
    scale = np.linalg.norm(wanted[np.isfinite(wanted) & (wanted > -5e3)]) or 1.0
    return np.linalg.norm(actual[differs] - wanted[differs]) / scale


def compare():
    errors = {optimize: error(optimize) for optimize in (False, True)}
    print(f"ONNX Runtime {ort.__version__}; relative error allowed: {case['tolerance']:.1e}")
    print(f"unoptimised: {errors[False]:.1e}; optimised: {errors[True]:.1e}")
    sys.exit(0 if errors[case["needs_optimizer"]] <= case["tolerance"] else 1)


def run():
    print(f"ONNX Runtime {ort.__version__}, {provider}: loading", flush=True)
    session = open_session(case["needs_optimizer"])
    for call in range(len(list(here.glob("test_data_set_*")))):
        print(f"call {call + 1}", flush=True)
        feeds = read_feeds(call)
        values = {name: ort.OrtValue.ortvalue_from_numpy(np.array(feeds[name])) for name in feeds}
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            if case["shared_buffers"].get(output.name) in values:
                binding.bind_ortvalue_output(
                    output.name, values[case["shared_buffers"][output.name]]
                )
            else:
                binding.bind_output(output.name)
        session.run_with_iobinding(binding)


def run_apart():
    try:
        command = [sys.executable, __file__, "--here"]
        status = subprocess.run(command, timeout=case["timeout"] + 2).returncode
        ending = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
    except subprocess.TimeoutExpired:
        status, ending = 1, "hung"
    print(ending)
    sys.exit(status if status in (0, 2) else 1)


# A case without a tolerance is a crash. With --here it runs in this process, as a debugger needs.
if "tolerance" in case:
    compare()
elif "--here" in sys.argv:
    run()
else:
    run_apart()
