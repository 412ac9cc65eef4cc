from functools import partial

import pytest
import torch

from lowshot import LowShotClassifier
from lowshot.runtime.torch_state import standard_torch_state


def convolution_precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.mkldnn.conv.fp32_precision


def test_convolutions_run_in_full_float32_and_cudnns_default_comes_back():
    before = convolution_precisions()
    assert torch.backends.cudnn.allow_tf32
    with standard_torch_state():
        assert convolution_precisions() == ("ieee", "ieee")
        assert not torch.backends.cudnn.allow_tf32
    assert convolution_precisions() == before
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("switch", "name", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
    ],
)
def test_the_callers_switch_comes_back(request, switch, name, value):
    request.addfinalizer(partial(setattr, switch, name, getattr(switch, name)))
    setattr(switch, name, value)
    with standard_torch_state():
        assert convolution_precisions() == ("ieee", "ieee")
    assert getattr(switch, name) == value


def test_the_default_device_changes_no_result_and_is_kept(data):
    expected = LowShotClassifier(device="cpu").fit(data.x, data.y).predict_proba(data.queries)
    torch.set_default_device("meta")
    try:
        found = LowShotClassifier(device="cpu").fit(data.x, data.y).predict_proba(data.queries)
        assert torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)
    assert (found == expected).all()
