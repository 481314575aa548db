"""The GPU tests that the pretend GPU skips, and why."""

import re

_REPEATS = "would repeat the emulator's own test"
_SCRATCH = "would not count the kernels' scratch memory"
_SLOW = "takes seconds, and another test runs Shunted in int8"
_BY_NAME = {
    r"on_the_current_stream": "needs work that is queued on streams",
    r"test_the_limit_is_obeyed_where_it_binds\[cuda.*-(native|auto)-": _SCRATCH,
    r"test_a_gpu_that_is_nearly_full": "would take many minutes over its 8,192 images",
    r"(change_no_bit|odd_shapes_meet_the_tolerance)\[.*gpu-": _REPEATS,
    r"(other_subnets_and_images_change_no_bit\[shunted|walks_in_cpp\[shunted by)": _SLOW,
}


def reason(item):
    for pattern, why in _BY_NAME.items():
        if re.search(pattern, item.name):
            return why
    target = getattr(item, "callspec", None) and item.callspec.params.get("target")
    if not isinstance(target, tuple) or target[0] != "gpu":
        return None
    # One type shows whether the evaluator and the families keep their tensors on the device.
    is_operator_test = item.path.parent.name in ("ops", "cuda")
    return _REPEATS if is_operator_test or "bfloat16" not in str(target[1]) else None
