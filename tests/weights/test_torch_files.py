"""Checks which of PyTorch's files are opened, and what users are told of the others."""

import argparse
import collections
import pathlib
import sys
import types

import numpy as np
import pytest

from arobust.errors import UserError
from arobust.weights import downloads, weight_files

FORMATS = pytest.mark.parametrize("is_zip", [True, False])


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the `torch` extra")


@FORMATS
def test_a_checkpoint_that_holds_code_is_refused_without_running_it(torch, tmp_path, is_zip, monkeypatch):
    path, trace = tmp_path / "w.pt", tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return exec, (f"open({str(trace)!r}, 'w').close()",)

    checkpoint = {"state_dict": {"fc.bias": torch.ones(2)}, "extra": Payload()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=is_zip)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(UserError, match=r"Python objects besides tensors \(.*exec\)"):
        weight_files.read(path)
    assert not trace.exists()
    torch.load(path, weights_only=False)
    assert trace.exists()


@FORMATS
def test_half_precision_saved_from_a_gpu_loads_under_any_name(torch, tmp_path, is_zip, monkeypatch):
    state = {"fc.bias": torch.nn.Parameter(torch.tensor([1.5, -2], dtype=torch.bfloat16))}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(state, tmp_path / "w.best", _use_new_zipfile_serialization=is_zip)
    assert b"cuda:7" in (tmp_path / "w.best").read_bytes()
    np.testing.assert_array_equal(weight_files.read(tmp_path / "w.best").tensors["fc.bias"], [1.5, -2])


@FORMATS
def test_a_file_that_is_cut_short_or_holds_a_whole_module_is_explained(torch, tmp_path, is_zip):
    path, layer = tmp_path / "w.pth", torch.nn.Sequential(torch.nn.Linear(50, 50))
    torch.save(layer, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match=r"(?s)Sequential.*model\.state_dict\(\)"):
        weight_files.read(path)
    torch.save(layer.state_dict(), path, _use_new_zipfile_serialization=is_zip)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="cut short"):
        weight_files.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"<!DOCTYPE html><html>", "Google Drive"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull")],
)
def test_a_failed_download_is_recognised_without_pytorch(tmp_path, monkeypatch, content, message):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "w.pt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        weight_files.read(tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("version", "message"), [(None, "needs PyTorch"), ("2.5.1+cu121", "Upgrade"), ("2.9.1", "Upgrade")]
)
def test_a_missing_or_unsafe_pytorch_is_refused(tmp_path, monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "torch", version and types.SimpleNamespace(__version__=version))
    (tmp_path / "w.pt").write_bytes(b"PK\x03\x04")
    with pytest.raises(UserError, match=message):
        weight_files.read(tmp_path / "w.pt")


def test_a_missing_checkpoint_is_not_taken_for_a_hub_name():
    with pytest.raises(downloads.MissingWeightsError, match="no weights at"):
        weight_files.read("nowhere/w.pt", offline=True)


@FORMATS
def test_harmless_values_beside_the_weights_load(torch, tmp_path, is_zip):
    beside = (
        argparse.Namespace(output=pathlib.Path("a")),
        np.float64(0.5),
        np.arange(3),
        collections.defaultdict(list, a=[1]),
    )
    checkpoint = {"state_dict": {"fc.bias": torch.ones(2)}, "others": beside, "scores": {"a.ckpt": torch.tensor(0.5)}}
    torch.save(checkpoint, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    found = weight_files.read(tmp_path / "w.pt")
    assert (list(found.tensors), found.notes) == (["fc.bias"], ()) and not torch.serialization.get_safe_globals().count(
        np.dtype
    )
    torch.save(checkpoint, tmp_path / "w.pt", pickle_protocol=4, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match="pickle protocol 4"):
        weight_files.read(tmp_path / "w.pt")


def test_the_averaged_weights_are_taken_unless_others_are_named(torch, tmp_path):
    def value(choice, **options):
        return weight_files.read(f"{tmp_path}/w.pt{choice}", **options).tensors["fc.bias"].item()

    plain, averaged, best = ({"fc.bias": torch.tensor([number])} for number in (1.0, 2.0, 3.0))
    torch.save({"state_dict": plain, "state_dict_ema": averaged, "best": {"model": best}}, tmp_path / "w.pt")
    assert [value(""), value("", averaged=False), value(":state_dict"), value(":best")] == [2, 1, 1, 3]
    with pytest.raises(UserError, match=r"Choose from: state_dict, state_dict_ema, best\.model"):
        value(":ema")
    sets = {
        f"{prefix}.{layer}.bias": each["fc.bias"]
        for prefix, each in (("net", plain), ("ema.module", averaged))
        for layer in ("a", "fc")
    }
    torch.save({"state_dict": sets}, tmp_path / "w.pt")
    assert [value(":state_dict.net"), value(":ema")] == [1, 2]
