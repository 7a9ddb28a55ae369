"""The command loses none of a user's files, and reads them however they were saved or named."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import eggfuse
from eggfuse.cli import main
from support.onnx_models import model, normal

X, W = normal(3, 8), normal(8, 4)
EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    product = model("(float[3, 8] x) => (y) { y = MatMul(x, w) }", w=W)
    onnx.save(product, "m.onnx", location="weights.npz", **EXTERNAL)
    np.save("x.npy", X)
    np.savez("x.npz", x=X)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx x.npz -o x.npz",
        "run m.onnx x=x.npy -o ./soft.npy",
        "run m.onnx soft.npy -o hard.npy",
        "run m.onnx x.npy -o weights.npz",
        "run m.onnx x.npy --precision int8 --calibration x.npz -o x.npz",
        "compile m.onnx --rules mine.py --emit graph -o mine.py",
        "compile m.onnx -o model.egf",
        "explain m.onnx --html weights.html",
    ],
)
def test_an_input_is_never_written_over(line, capsys):
    Path("mine.py").write_text("# rules")
    os.link("x.npy", "hard.npy")
    os.symlink("x.npy", "soft.npy")
    os.symlink("m.onnx", "model.egf")
    os.symlink("weights.npz", "weights.html")
    before = contents()
    assert main(line.split()) == 1
    assert "it is the input" in capsys.readouterr().err and contents() == before


def test_an_earlier_commands_input_may_be_written():
    assert main(["run", "m.onnx", "x.npz"]) == main(["run", "m.onnx", "x.npy", "-o", "x.npz"]) == 0
    assert list(np.load("x.npz")) == ["y"]


def test_an_onnx_model_is_not_saved_over_its_own_files():
    fast, before = eggfuse.optimize("m.onnx"), contents()
    for write in (fast.save, fast.report.to_html):
        for name in ("m.onnx", "weights.npz"):
            with pytest.raises(eggfuse.OptionError, match="it is the input"):
                write(name)
    assert contents() == before


@pytest.mark.parametrize(("line", "name"), [("", "m.egf"), ("-o net.o", "net.h")])
def test_a_name_that_the_command_chose_replaces_only_its_own_file(line, name, capsys):
    command = ["compile", "m.onnx", *line.split()]
    assert main(command) == main(command) == 0
    Path(name).write_text("mine")
    before = contents()
    assert main(command) == 1
    assert "did not write" in capsys.readouterr().err and contents() == before


def test_external_data_is_read_once_even_if_the_compile_waits_for_a_call():
    text = """(float[3, 8] x, int64[n] shape) => (y) {
        c = Constant<value = float[1] {0}>()  p = MatMul(x, w)  q = Add(p, c)  y = Reshape(q, shape)
    }"""
    proto = model(text, w=W)
    proto.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(W[0], "c"))
    onnx.save(proto, "late.onnx", location="late.bin", convert_attribute=True, **EXTERNAL)
    assert os.path.getsize("late.bin") >= W.nbytes + W[0].nbytes
    fast = eggfuse.optimize("late.onnx")
    Path("late.bin").write_bytes(bytes(os.path.getsize("late.bin")))
    np.testing.assert_allclose(fast(X, np.int64([12])), (X @ W + W[0]).ravel(), atol=1e-5)
    os.remove("late.bin")
    np.testing.assert_allclose(fast(X, np.int64([1, 3, 4]))[0], X @ W + W[0], atol=1e-5)


def test_files_may_be_named_and_laid_out_in_any_way(capsys):
    os.rename("m.onnx", "A B.ONNX")
    os.mkdir("day=1")
    np.save("day=1/x=2.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed("packed.npz", x=X.astype(">f4"))
    os.rename("packed.npz", "PACKED.NPZ")
    saved = os.fsdecode(b"caf\xe9.EGF")
    assert main(["compile", "A B.ONNX", "-o", saved]) == 0
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(Path("x.npy").read_bytes())
        pipe.close()
        for given in ("day=1/x=2.npy", "x=day=1/x=2.npy", "PACKED.NPZ", f"/dev/fd/{reader}"):
            assert main(["run", saved, given, "-o", "Y.NPY"]) == 0
            np.testing.assert_allclose(np.load("Y.NPY"), X @ W, atol=1e-5)
    for given, missing in (("x=day=1/no.npy", "day=1/no.npy"), ("./a=b.npy", "a=b.npy")):
        assert main(["run", saved, given]) == 1
        assert f"error: {missing}: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("cut.npy", "cut.npy is not an .npy or .npz file of numbers (Failed to read all data"),
        ("words.npy", "words.npy holds <U1, not numbers"),
        ("notes.npz", "'notes.txt' in notes.npz holds no array"),
        ("x=two.npz", "two.npz holds 2 arrays"),
    ],
)
def test_an_unusable_input_is_explained(given, message, capsys):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    np.save("words.npy", ["a"])
    np.savez("two.npz", X, X)
    with zipfile.ZipFile("notes.npz", "w") as archive:
        archive.writestr("notes.txt", "text")
    assert main(["run", "m.onnx", given]) == 1
    assert message in capsys.readouterr().err


def test_unnamed_inputs_keep_their_order_and_each_result_has_its_own_name(capsys):
    class Alike(torch.nn.Module):
        def forward(self, xs):
            return {"a": [xs[2] + 1, xs[10] + 1], "a_0": xs[3] + 1, "a_0.npy": xs[4] + 1}

    program = torch.export.export(Alike(), ([torch.zeros(1) for _ in range(11)],))
    torch.export.save(program, "m.pt2")
    os.rename("m.pt2", "M.PT2")
    np.savez("xs.npz", **dict(sorted((f"arr_{n}", np.float32([n])) for n in range(11))))
    assert main(["compile", "M.PT2"]) == 0
    for path in ("M.PT2", "M.egf"):
        capsys.readouterr()
        assert main(["run", path, "xs.npz", "-o", "y.npz", "--json"]) == 0
        got = {name: x.item() for name, x in np.load("y.npz").items()}
        assert got == {"a_0_": 3, "a_1": 11, "a_0": 4, "a_0.npy_": 5}
        assert list(json.loads(capsys.readouterr().out)["outputs"]) == list(got)
