"""Each stored format gives the weights that its own library gives, bit for bit, in any slices."""

import itertools
import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.integrations.finegrained_fp8 import Fp8Dequantize  # noqa: E402
from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # noqa: E402

from gacc.ops import nf4  # noqa: E402
from gacc.recipes.hub.headers import read_headers  # noqa: E402
from gacc.recipes.hub.quantised import bnb, dequantised  # noqa: E402
from gacc.recipes.hub.source import Pretrained  # noqa: E402
from tests.recipes.hub.quantised.folders import mxfp4_parts, store, their_fp8  # noqa: E402

NAME = "layer.weight"
SCALES = "layer.weight_scale_inv"
their_floats = Fp8Dequantize(None)._dequantize_one


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dequantised, "BAND", 300)
    monkeypatch.setattr("gacc.recipes.hub.stored.CHUNK", 500)


def read(folder, weights, **settings):
    return read_headers(Pretrained(str(store(folder, weights, settings)), None))


def assert_gives(stored, expected):
    assert stored.shape == expected.shape
    torch.testing.assert_close(stored.load(), expected, rtol=0, atol=0)
    assert torch.equal(torch.cat(list(stored.rows())), expected)
    values = torch.full((expected.numel(),), torch.nan)
    cuts = [0, *sorted(torch.randint(len(values), (5,)).tolist()), len(values) - 1, len(values)]
    for first, end in itertools.pairwise(cuts):
        stored.fill(NAME, first, values[first:end])
    assert torch.equal(values, expected.flatten().float())


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize(("shape", "block"), [((24, 40), (8, 4)), ((3, 16, 24), (4, 8)), ((3, 6, 10), None)])
def test_fp8(tmp_path, shape, block, scale_fmt):
    weights = their_fp8({NAME: torch.randn(shape) * torch.rand(shape[-1])}, block, scale_fmt)
    expected = their_floats(weights[NAME], weights[SCALES], torch.float32)
    found = read(tmp_path, weights, quant_method="fp8", weight_block_size=block)
    assert list(found) == [NAME]
    assert_gives(found[NAME], expected)
    if len(shape) == 2:
        assert_gives(found[NAME].t(), expected.t())


@pytest.mark.parametrize("shape", [(17, 30), (18, 25), (2, 24, 29)])
def test_fp8_blocks_at_the_edges_may_be_short(tmp_path, shape):
    """`transformers` takes no such matrix, so it gets the larger one that this was cut from."""
    whole = their_fp8({NAME: torch.randn(*shape[:-2], 24, 32)}, (8, 8))
    corner = ..., slice(shape[-2]), slice(shape[-1])
    found = read(tmp_path, whole | {NAME: whole[NAME][corner]}, quant_method="fp8", weight_block_size=[8, 8])
    assert_gives(found[NAME], their_floats(whole[NAME], whole[SCALES], torch.float32)[corner])


@pytest.mark.parametrize(
    ("key", "scales", "settings"),
    [
        (SCALES, torch.tensor(0.3), {"weight_block_size": None}),
        (SCALES, torch.tensor([[0.3, 0.7]]).bfloat16(), {}),
        ("layer.weight_scale", torch.tensor([0.3]), {"weight_block_size": [4, 4]}),
        ("layer.scale", torch.tensor([[0.5, 4.0]]).to(torch.float8_e8m0fnu), {}),
        (SCALES, torch.arange(100, 148, dtype=torch.uint8).view(6, 8), {"quant_method": "mxfp8"}),
    ],
)
def test_other_spellings_of_fp8_scales(tmp_path, key, scales, settings):
    codes = torch.randn(6, 256).to(torch.float8_e4m3fn)
    unneeded = {"layer.activation_scale": torch.ones(()), "layer.input_scale": torch.ones(1)}
    found = read(tmp_path, {NAME: codes, key: scales, **unneeded}, **{"quant_method": "fp8"} | settings)
    assert list(found) == [NAME]
    assert_gives(found[NAME], their_floats(codes, scales, torch.float32))


def test_4_bit_experts_among_fp8_weights(tmp_path):
    codes = torch.randint(-128, 128, (10, 48), dtype=torch.int8)
    scales = torch.randint(115, 130, (10, 3), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    found = read(tmp_path, {NAME: codes, "layer.scale": scales}, quant_method="fp8", weight_block_size=[128, 128])
    assert_gives(found[NAME], their_floats(codes, scales, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("strategy", "grid"), [("tensor", (1,)), ("channel", (12, 1)), ("block", (3, 2))])
def test_compressed_tensors_multiplies_in_the_dtype_of_its_scales(tmp_path, strategy, grid, dtype):
    codes, scales = torch.randn(12, 16).to(torch.float8_e4m3fn), torch.rand(grid).to(dtype)
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, "block_structure": [4, 8]}
    settings = {"format": "float-quantized", "config_groups": {"group_0": {"weights": scheme}}}
    weights = {NAME: codes, f"{NAME}_scale": scales, f"{NAME}_zero_point": torch.zeros(grid).to(codes.dtype)}
    found = read(tmp_path, weights, quant_method="compressed-tensors", **settings)
    assert list(found) == [NAME]
    assert_gives(found[NAME], their_floats(codes, scales, dtype))


def test_mxfp4(tmp_path):
    weights = mxfp4_parts("experts.down_proj", 3, 96, 7, exponents=(1, 250))
    found = read(tmp_path, weights, quant_method="mxfp4")
    assert list(found) == ["experts.down_proj"]
    assert_gives(found["experts.down_proj"], convert_moe_packed_tensors(*weights.values(), dtype=torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "block", "dtype", "storage"),
    [
        ((200, 96), 64, torch.bfloat16, torch.uint8),
        ((130, 100), 32, torch.float32, torch.bfloat16),
        ((37, 51), 64, torch.float16, torch.uint8),
        ((3, 5), 128, torch.float32, torch.float32),
        ((4, 40, 64), 4096, torch.bfloat16, torch.float16),
    ],
)
def test_bitsandbytes(tmp_path, shape, block, dtype, storage, kind, double):
    library = pytest.importorskip("bitsandbytes.functional")
    options = {"blocksize": block, "compress_statistics": double, "quant_type": kind, "quant_storage": storage}
    with torch.compiler.set_stance("force_eager"):
        codes, state = library.quantize_4bit(torch.randn(shape).to(dtype), **options)
        expected = library.dequantize_4bit(codes, state)
    weights = {f"{NAME}.{key}": x for key, x in state.as_dict(packed=True).items()}
    found = read(tmp_path, weights | {NAME: codes}, load_in_4bit=True)
    assert list(found) == [NAME]
    assert_gives(found[NAME], expected)


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantising_an_nf4_file_again_keeps_its_codes(tmp_path, dtype, double):
    library = pytest.importorskip("bitsandbytes.functional")
    with torch.compiler.set_stance("force_eager"):
        weight = (0.02 * torch.randn(200, 96)).to(dtype)
        codes, state = library.quantize_4bit(weight, compress_statistics=double, quant_type="nf4")
    weights = {f"{NAME}.{key}": x for key, x in state.as_dict(packed=True).items()}
    new_codes, scales = nf4.quantise(read(tmp_path, weights | {NAME: codes}, load_in_4bit=True)[NAME].load().view(-1))
    assert torch.equal(new_codes.flatten(), codes.flatten())
    assert double or torch.equal(scales.flatten(), state.absmax)


@pytest.mark.slow
def test_every_type_with_conv1d_layers_is_known():
    models = Path(transformers.__file__).parent / "models"
    paths = [path for path in models.glob("*/modeling_*.py") if b" Conv1D(" in path.read_bytes()]
    layers = {path: re.findall(r"(\w+) = Conv1D\(", path.read_text()) for path in paths}
    types = {path.parent.name.replace("openai", "openai-gpt") for path in paths}
    assert types == set(bnb._CONV1D_TYPES)
    assert {f".{name}.weight" for names in layers.values() for name in names} == set(bnb._CONV1D_WEIGHTS)


def test_a_slice_decodes_only_its_own_rows_and_a_band_at_a_time(tmp_path, monkeypatch):
    stored = read(tmp_path, mxfp4_parts("down_proj", 4, 64, 30), quant_method="mxfp4")["down_proj"]
    bands, band = [], type(stored.decoder).band
    monkeypatch.setattr(type(stored.decoder), "band", lambda self, *span: bands.append(span) or band(self, *span))
    stored.fill("down_proj", (64 + 50) * 30 + 7, torch.empty(16 * 30))
    assert bands == [(1, 50, 60), (1, 60, 64), (2, 0, 3)]
