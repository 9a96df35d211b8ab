import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from hw_plugin.layers import tower
from hw_plugin.native import library


@torch.inference_mode()
def test_a_plain_torch_tower_runs_on_the_kernels(monkeypatch):
    torch.manual_seed(0)
    norm, project, x = nn.LayerNorm(12), nn.Linear(12, 36), torch.randn(2, 9, 12)

    def block():
        q, k, v = project(norm(x)).view(2, 9, 3, 2, 6).permute(2, 0, 3, 1, 4)
        return x + nn.functional.gelu(sdpa(q, k[:, :, :5], v[:, :, :5]).transpose(1, 2).flatten(2))

    called, encode = set(), library.encode_call
    monkeypatch.setattr(library, "encode_call", lambda n, *a: called.add(n) or encode(n, *a))
    with tower.OnKernels():
        found = block()
    torch.testing.assert_close(found, block())
    assert {"norm", "linear", "packed_attention", "activation", "arithmetic"} <= called


@torch.inference_mode()
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.eye(4) > 0}])
def test_attention_that_we_lack_stays_on_torch_and_says_so(options, monkeypatch):
    notes, x = [], torch.randn(1, 2, 4, 8)
    monkeypatch.setattr(tower.slow_paths, "note", notes.append)
    with tower.OnKernels():
        found = sdpa(x, x, x, **options)
    assert torch.equal(found, sdpa(x, x, x, **options))
    assert "scaled_dot_product_attention" in notes[0]


@torch.inference_mode()
@pytest.mark.parametrize("shape", [(5, 21), (2, 5, 20)])
def test_a_convolution_over_time(shape, monkeypatch):
    monkeypatch.setattr(tower.slow_paths, "note", pytest.fail)
    convolution, x = nn.Conv1d(5, 7, 3, stride=2, padding=1), torch.randn(shape)
    with tower.OnKernels():
        found = convolution(x)
    torch.testing.assert_close(found, convolution(x))


def test_windows_within_an_image_do_not_see_each_other():
    x = torch.randn(2, 7, 2, 8)
    parts = [sdpa(*[part.transpose(1, 2)] * 3, scale=0.5) for part in x.split([3, 4], 1)]
    found = tower._attend(x, x, x, 0.5, torch.tensor([0, 3, 7], dtype=torch.int32))
    torch.testing.assert_close(found, torch.cat(parts, 2).transpose(1, 2))
