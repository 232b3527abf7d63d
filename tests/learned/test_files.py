"""Weight files of ours, flax's and PyLO's. The foreign ones are written here, from their documented layouts."""

import json
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import msgpack
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests.helpers import assert_same, random_theta, reference_path, rule_id
from torchlopt import learned

ADAFAC, VELO = learned.AdafacMLP(3, 3), learned.VeLO(5, 2, 3, 2)
PUBLISHED = [
    learned.MLP(3, 1),
    ADAFAC,
    learned.NNAdam(3),
    learned.RNNMLP(3, 1, 4, 2, 5, 6),
    VELO,
    learned.Celo(5, 2, 3, 3),
]


def flax_array(tensor, shape=None, dtype="float32"):
    payload = msgpack.packb([list(tensor.shape) if shape is None else shape, dtype, tensor.numpy().tobytes()])
    return msgpack.ExtType(1 if tensor.ndim else 3, payload)


def flax_tree(theta):
    """As haiku nests it: the modules' keys hold slashes themselves, and come sorted as text."""
    tree = {}
    for key in sorted(theta):
        module, _, leaf = key.rpartition("/")
        (tree.setdefault(module, {}) if module else tree)[leaf] = flax_array(theta[key])
    return tree


def write(path, tree):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgpack.packb(tree))
    return path


def pylo_layer(name, theta, w, b):
    return {f"{name}.weight": theta[w].T.contiguous(), f"{name}.bias": theta[b]}


def write_pylo(folder, tensors):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def pylo_meta_mlp(theta):
    layers = ["input", *(f"linear_{n}" for n in range(sum("/w" in key for key in theta) - 2)), "output"]
    return {
        k: v
        for n, name in enumerate(layers)
        for k, v in pylo_layer(f"network.{name}", theta, f"nn/~/w{n}", f"nn/~/b{n}").items()
    }


def pylo_velo(theta):
    rnn = {"lstm_init_state.0": theta["lstm_init_state/hidden"], "lstm_init_state.1": theta["lstm_init_state/cell"]}
    names = {
        "mix_layer1": "linear",
        "mix_layer2": "linear_1",
        "final_mix_layer": "linear_2",
        "lstm.linear": "rnn/linear",
    }
    for theirs, ours in (names | {"rnn_to_controls": "rnn_to_controls", "step_size": "step_size"}).items():
        rnn |= pylo_layer(theirs, theta, f"rnn_params/{ours}/w", f"rnn_params/{ours}/b")
    stack = {key.removeprefix("ff_mod_stack/~/"): value for key, value in theta.items()}
    mlp = {"input_weights_": torch.cat([stack[f"w0__{n}"] for n in range(14)], 1).mT, "input_bias_": stack["b0"]}
    mlp |= {"hidden_weights_.0": stack["w1"].mT, "hidden_bias_.0": stack["b1"], "input_weights": torch.ones(3, 30)}
    mlp |= {"output_weights_": stack["w2"].mT, "output_bias_": stack["b2"]}
    return rnn, {key: value.contiguous() for key, value in mlp.items()}


@pytest.mark.parametrize("rule", PUBLISHED, ids=rule_id)
@pytest.mark.parametrize(
    "wrap", [lambda t: t, lambda t: {"params": t, "gen_id": "x", "step": 3}, lambda t: {"0": t, "1": "x", "2": 3}]
)
def test_a_flax_file_gives_its_rule_sizes_and_weights(rule, wrap, tmp_path):
    assert_same(
        learned.load(write(tmp_path / "theta.state", wrap(flax_tree(random_theta(rule))))), (rule, random_theta(rule))
    )


def test_celos_real_file_is_the_default_celo():
    assert learned.load(reference_path("celo"))[0] == learned.Celo()


def test_pylos_files_are_renamed_and_transposed(tmp_path):
    offsets = {name: torch.zeros_like(value) for name, value in random_theta(ADAFAC).items() if "decays" in name}
    theta = random_theta(ADAFAC) | offsets
    with pytest.warns(UserWarning, match="taken for your own: step_mult=0.001"):
        assert_same(learned.load(write_pylo(tmp_path / "mlp", pylo_meta_mlp(theta))), (ADAFAC, theta))
    halves = [write_pylo(tmp_path / str(n), half) for n, half in enumerate(pylo_velo(random_theta(VELO)))]
    assert_same(learned.load(halves), (VELO, random_theta(VELO)))
    for half in halves:
        with pytest.raises(ValueError, match="Pass both halves"):
            learned.load(half)
    celo2 = learned.Celo2(5, 3)
    assert_same(learned.load(write_pylo(tmp_path / "celo2", random_theta(celo2))), (celo2, random_theta(celo2)))


def test_pylos_default_weights_get_pylos_settings_by_path_too(tmp_path):
    tensors = pylo_meta_mlp(random_theta(learned.AdafacMLP(32, 2)))
    with pytest.warns(UserWarning, match="taken for PyLO's default"):
        rule, theta = learned.load(write_pylo(tmp_path / "download", tensors))
    assert (rule.step_mult, theta["rms_decays"].item()) == (0.01, pytest.approx(0.01079706))
    with warnings.catch_warnings(action="error"):
        assert_same(learned.load(tmp_path / "download", step_mult=0.01), (rule, theta))
        assert_same(learned.load(write_pylo(tmp_path / "mulo", tensors)), (rule, theta))
        rule, theta = learned.load(write_pylo(tmp_path / "elo", tensors))
    assert (rule.step_mult, theta["rms_decays"].item()) == (0.001, 0)


def test_a_velo_of_the_small_ones_sizes_gets_its_multiplier(tmp_path):
    with pytest.warns(UserWarning, match="taken for amoudgl/velo-s"):
        assert learned.load(write(tmp_path / "w", flax_tree(random_theta(learned.VeLO(64, 32)))))[0].ff_mult == 1


def test_celo2s_own_flax_file_is_renamed(tmp_path):
    theta = random_theta(learned.Celo2())
    names = {f"w0__{n}": f"w0.{n}" for n in range(14)} | {"b0": "b0"}
    names |= {"w1": "dense_w.0", "b1": "dense_b.0", "w2": "dense_w.1", "b2": "dense_b.1"}
    tree = {"ff_mod_stack": {"~": {theirs: flax_array(theta[ours]) for theirs, ours in sorted(names.items())}}}
    assert_same(learned.load(write(tmp_path / "celo2/theta.state", tree).parent), (learned.Celo2(), theta))
    with pytest.raises(ValueError, match="Celo2-base, a rule that torchlopt lacks"):
        learned.load(write(tmp_path / "celo2-base/theta.state", tree))


def test_hub_ids_are_read_from_the_cache_with_their_known_settings(tmp_path, monkeypatch):
    from huggingface_hub import constants

    def snapshot(hub_id):
        folder = tmp_path / f"models--{hub_id.replace('/', '--')}"
        (folder / "refs").mkdir(parents=True)
        (folder / "refs" / "main").write_text("a" * 40)
        return folder / "snapshots" / ("a" * 40)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write(snapshot("amoudgl/velo-s") / "theta.state", flax_tree(random_theta(VELO)))
    write_pylo(snapshot("btherien/mulo"), pylo_meta_mlp(random_theta(ADAFAC)))
    for name, half in zip(("RNN", "MLP"), pylo_velo(random_theta(VELO)), strict=True):
        write_pylo(snapshot(f"Pauljanson002/VeLO_{name}"), half)
    assert (learned.load("amoudgl/velo-s")[0].ff_mult, learned.load("amoudgl/velo-s", ff_mult=7)[0].ff_mult) == (1, 7)
    rule, theta = learned.load("btherien/mulo")
    assert (rule.step_mult, theta["rms_decays"].item()) == (0.01, pytest.approx(0.01079706))
    assert_same(learned.load(next(tmp_path.glob("*mulo/snapshots/*/*"))), (rule, theta))
    assert_same(learned.load("Pauljanson002/VeLO_MLP"), (VELO, random_theta(VELO)))
    with pytest.raises(FileNotFoundError, match="nobody/nothing does not exist as a path, and could not be fetched"):
        learned.load("nobody/nothing")


def ours(path, tensors=None, **metadata):
    learned.save(path, ADAFAC, random_theta(ADAFAC))
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    save_file({k: v for k, v in (random_theta(ADAFAC) | (tensors or {})).items() if v is not None}, path, metadata)
    return path


def flax(path, **entries):
    return write(path, flax_tree(random_theta(ADAFAC)) | entries)


def huge(path):
    with path.open("wb") as file:
        file.truncate(2**30 + 1)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, "holds none of"),
        (Path.touch, "truncated"),
        (lambda path: path.write_bytes(ours(path).read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(flax(path).read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_text("<html>404: not found</html>"), "neither a safetensors file nor a flax"),
        (lambda path: torch.save(Bomb(), path), "pickle"),
        (lambda path: torch.save(Bomb(), path, _use_new_zipfile_serialization=False), "pickle"),
        (lambda path: save_file({"encoder.weight": torch.ones(1)}, path), "Is it a model's file"),
        (lambda path: path.write_bytes((2**60).to_bytes(8, "little") + b"{}"), "claims a header of"),
        (huge, "the limit is 1,073,741,824"),
        (lambda path: ours(path, format_version="2"), "format version 2.*Upgrade"),
        (lambda path: ours(path, format="torchlopt-checkpoint"), "format 'torchlopt-checkpoint'"),
        (lambda path: ours(path, rule="lion"), "'lion' is unknown; the known ones are adafac_mlp"),
        (lambda path: ours(path, settings="[1"), "'settings' is damaged"),
        (lambda path: ours(path, settings='{"width": 3}'), "no setting 'width'"),
        (lambda path: ours(path, settings=json.dumps({"hidden_size": 10**9})), "from 1 to 1024"),
        (lambda path: ours(path, {"nn/~/b1": None}), "lack .*nn/~/b1"),
        (lambda path: ours(path, {"nn/~/b1": torch.ones(4)}), r"'nn/~/b1' has shape \(4,\)"),
        (lambda path: ours(path, {"nn/~/b1": torch.full((3,), torch.nan)}), "'nn/~/b1' is not finite"),
        (lambda path: flax(path, rms_decays=flax_array(torch.ones(2))), r"'rms_decays' has shape \(2,\)"),
        (lambda path: flax(path, rms_decays=flax_array(torch.ones(1), [10**6, 10**6])), "claims the shape"),
        (lambda path: flax(path, rms_decays=flax_array(torch.ones(1), dtype="object")), "dtype 'object'"),
        (lambda path: flax(path, rms_decays=msgpack.ExtType(42, b"\x80\x04.")), "extension type 42"),
        (lambda path: flax(path, junk=[[[]] * 200] * 200), "more than 1024 maps and lists"),
        (
            lambda path: write(
                path, flax_tree({k: v for k, v in random_theta(PUBLISHED[-1]).items() if "ff_mod" not in k})
            ),
            "Celo-Adam",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(make, message, tmp_path):
    make(tmp_path / "weights")
    with pytest.raises((ValueError, FileNotFoundError), match=message) as refusal:
        learned.load(tmp_path / "weights")
    assert str(tmp_path / "weights") in str(refusal.value)


@pytest.mark.filterwarnings("ignore:.*does not hold its settings")
@pytest.mark.parametrize("kind", ["ours", "flax", "pylo"])
def test_a_mangled_file_loads_as_a_whole_rule_or_is_refused(kind, tmp_path):
    path, chance, refused = tmp_path / "w", random.Random(0), 0
    {"ours": ours, "flax": flax, "pylo": lambda path: save_file(pylo_meta_mlp(random_theta(ADAFAC)), path)}[kind](path)
    original = path.read_bytes()
    for _ in range(600):
        content = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content))
            content[at : at + chance.choice([0, 1, 1, 1, 1, 9])] = chance.choice(
                [chance.randbytes(1), b"%d" % chance.randrange(10)]
            )
        path.write_bytes(content)
        try:
            rule, theta = learned.load(path)
        except ValueError:
            refused += 1
        else:
            assert {k: v.shape for k, v in theta.items()} == {k: v.shape for k, v in random_theta(rule).items()}
    assert 100 < refused < 600


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    before = ours(tmp_path / "w").read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        learned.save(tmp_path / "w", VELO, random_theta(VELO))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.slow
def test_starting_prints_nothing_and_imports_no_heavy_library(tmp_path):
    code = f"""
import sys, torch, torchlopt
torchlopt.LearnedOptimizer(torch.nn.Linear(2, 2), {str(flax(tmp_path / "w"))!r})
sys.exit(len({{"hydra", "sklearn", "matplotlib", "tensorboard", "huggingface_hub", "jax"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
