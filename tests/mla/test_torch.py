"""The PyTorch operator against its definition. `tests/run --torch` installs the package and runs these."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

REASON = "needs PyTorch and lockstep-mla: use tests/run --torch"
torch = pytest.importorskip("torch", reason=REASON)
lockstep_mla = pytest.importorskip("lockstep_mla", reason=REASON)

from mla.cases import DIM, SCALE, Case, decibels, layer_case, reference  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "kernels/python/examples/train.py"
sparse_mla = lockstep_mla.sparse_mla


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU that PyTorch sees")
    return request.param


def expect_close(case, wanted=None, **options):
    wanted = wanted or reference(case, options.get("dlse"))
    got = case.run(**options)
    assert got.keys() == wanted.keys()
    assert [name for name in got if not got[name].isfinite().all()] == []
    levels = {name: round(decibels(wanted[name], got[name]), 1) for name in got}
    print("dB:", levels)
    assert all(level > 40 for level in levels.values()), levels
    return got


def expect_same(wanted, got):
    def as_bytes(tensor):
        return tensor.to(wanted["o"].device).view(torch.uint8)

    assert [name for name in wanted if not torch.equal(as_bytes(wanted[name]), as_bytes(got[name]))] == []


def small_case(device, lengths=(40,), width=576):
    return layer_case("flash", 4, lengths, device, width)


@pytest.mark.parametrize("several", [False, True], ids=["one", "several"])
@pytest.mark.parametrize("length", [256, 512, 1024, 4096])
@pytest.mark.parametrize("ratio", [0, 4, 128])
@pytest.mark.parametrize("model", ["flash", "pro"])
def test_layers_match_the_reference(device, model, ratio, length, several, pytestconfig):
    if device == "cpu" and length > pytestconfig.getoption("--mla-cpu-tokens"):
        pytest.skip("longer than --mla-cpu-tokens")
    case = layer_case(model, ratio, [length // 4 + 3, length, 1] if several else [length], device)
    got = expect_close(case)
    assert not got["dq"][..., DIM:].any()
    assert not got["dkv"][..., DIM:].any()


def test_fully_masked_first_tile(device):
    case = layer_case("flash", 4, [96], device)
    assert (case.indices[:64, :64] == -1).all()
    expect_close(case)
    case.sink = None
    expect_close(case)


def test_fully_masked_row(device):
    case = small_case(device)
    case.indices[7] = -1
    got = expect_close(case)
    assert not got["o"][7].any()
    assert not got["dq"][7].any()
    torch.testing.assert_close(got["lse"][7], case.sink)

    case.sink = None
    got = case.run()
    assert (got["lse"][7] == -torch.inf).all()
    assert not got["o"][7].any()
    assert not got["dq"][7].any()
    case.indices[7, 0], case.d_o[7] = 0, 0  # which the reference can take, and adds nothing
    assert decibels(reference(case)["dkv"], got["dkv"]) > 40


def test_topk_384(device):
    case = layer_case("flash", 4, [1024 if device == "cuda" else 64], device)
    case.indices = torch.randint_like(case.indices[:, :1].expand(-1, 384), len(case.kv))
    expect_same(expect_close(case), case.run())


@pytest.mark.parametrize("length", [16, 128, 512])
def test_random_ratio_4_pool_is_not_taken_for_a_causal_one(device, length):
    """The second case has the very sizes of a ratio-128 layer."""
    expect_close(layer_case("flash", 4, [length], device))
    case = layer_case("flash", 128, [max(length, 128)], device)
    case.indices[:, 128:] = torch.randint_like(case.indices[:, 128:], len(case.q), len(case.kv))
    expect_close(case)


def test_repeated_indices_count_each_time(device):
    case = small_case(device)
    case.indices = torch.randint_like(case.indices, 3)
    expect_close(case)


@pytest.mark.parametrize("shift", [-20000.0, 20000.0], ids=["very_negative", "very_large"])
def test_extreme_scores(device, shift):
    """One column moves every score by about 900, far past where e^x is finite."""
    case = small_case(device)
    case.q[..., 0], case.kv[..., 0], case.sink = shift, 1.0, case.sink + shift * SCALE
    got = expect_close(case)
    assert got["lse"].abs().min() > 800


def test_no_leak_between_sequences(device):
    case = small_case(device, [24, 40, 16])
    case.indices[24:64, 0], case.indices[24:64, 1] = 50, -3  # just outside the second sequence's rows
    tokens, rows = slice(24, 64), slice(30, 80)
    alone = Case(case.q[tokens], case.kv[rows], case.indices[tokens], case.sink, case.d_o[tokens], {}).run()
    for tensor, own in (case.q, tokens), (case.d_o, tokens), (case.kv, rows):
        tensor[: own.start], tensor[own.stop :] = torch.nan, torch.nan
    got = case.run()
    del alone["dsink"]
    expect_same(alone, {name: got[name][rows if name == "dkv" else tokens] for name in alone})


def test_indices_past_the_end_are_empty(device):
    case = small_case(device)
    wanted = case.run()
    for index in len(case.kv), 2**31 - 1, -(2**31):
        case.indices[(case.indices < 0) | (case.indices >= len(case.kv))] = index
        expect_same(wanted, case.run())


def test_width_512_without_sinks_and_with_a_gradient_for_lse(device):
    case = small_case(device, width=512)
    case.kv, case.sink = case.kv[:, 0], None
    expect_close(case, dlse=20 * torch.randn(case.q.shape[:2], device=device))


def test_padding_is_never_read(device):
    case = small_case(device)
    wanted = case.run()
    case.q[..., DIM:], case.kv[..., DIM:] = torch.nan, torch.nan
    expect_same(wanted, case.run())


def test_the_default_scale_follows_the_width(device):
    for width in 512, 576:
        case = small_case(device, width=width)
        given = case.q, case.kv, case.indices, case.sink
        assert torch.equal(sparse_mla(*given)[0], sparse_mla(*given, width**-0.5)[0])


def test_100_runs_are_identical(device):
    case = layer_case("flash", 4, [1024, 300] if device == "cuda" else [12, 5], device)
    wanted = case.run()
    for _ in range(100):
        expect_same(wanted, case.run())


def test_the_workspace_changes_no_bit(device):
    case = small_case(device)
    least, good = lockstep_mla.workspace_bytes(case.q, case.kv, case.indices)
    assert least < good
    for limit in least, (least + good) // 2, 1 << 50:
        expect_same(case.run(), case.run(workspace_limit=limit))
    with pytest.raises(ValueError, match=f"has {least - 1} bytes, but needs at least {least}"):
        case.run(workspace_limit=least - 1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_portable_gives_the_cpus_bits(device):
    case = layer_case("pro", 4, [150, 37], "cpu")
    expect_same(case.run(), case.to(device).run(math="portable"))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_default_takes_tensor_cores_where_there_are_any(device):
    case = small_case(device)
    has_them = not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)
    expect_same(case.run(), case.run(math="tensor" if has_them else "portable"))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_last_of_40k_tokens_get_the_bits_that_they_get_alone(device):
    """q is then larger than 2^31 bytes."""
    if torch.cuda.get_device_properties(0).total_memory < 20 << 30:
        pytest.skip("needs 20 GB on the card")
    case, last = layer_case("flash", 4, [40960], device), slice(-256, None)
    alone = Case(case.q[last], case.kv, case.indices[last], case.sink, case.d_o[last], {})
    wanted, got = expect_close(alone), case.run()
    expect_same({name: got[name][last] for name in ("o", "lse", "dq")}, wanted)
    rows = slice(40960 - 128, 40960)  # which no other token sees
    assert torch.equal(got["dkv"][rows], wanted["dkv"][rows])
    del case, alone, got
    torch.cuda.empty_cache()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_both_passes_replay_from_a_graph_on_another_stream(device):
    case = small_case(device)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = case.run()
    case.q.mul_(0.5)
    graph.replay()
    expect_same(case.run(), got)


def test_views_give_the_same_bits(device):
    case = small_case(device)
    wanted = case.run()
    case.q, case.d_o = (each.transpose(0, 1).contiguous().transpose(0, 1) for each in (case.q, case.d_o))
    case.kv = torch.cat([case.kv.new_zeros(1), case.kv.flatten()])[1:].view(case.kv.shape)
    case.indices = case.indices.repeat_interleave(2, dim=1)[:, None, ::2]
    expect_same(wanted, case.run())


def test_no_tokens_give_gradients_of_zero(device):
    case = small_case(device)
    case.q, case.indices, case.d_o = case.q[:0], case.indices[:0], case.d_o[:0]
    got = case.run()
    assert got["o"].shape == (0, 64, DIM)
    assert not got["dkv"].any()
    assert not got["dsink"].any()


def test_torch_compile_gives_the_same_bits(device):
    compiled = torch.compile(sparse_mla, fullgraph=True, dynamic=True)
    for lengths in [24, 9], [30, 12, 20]:
        case = small_case(device, lengths)
        expect_same(case.run(), case.run(compiled))


def test_the_operator_keeps_pytorchs_rules(device):
    case = small_case(device, [6])
    q, kv, sink = (each.requires_grad_() for each in (case.q, case.kv, case.sink))
    for given in sink, None:
        arguments = q, kv, case.indices, given, None, None, SCALE, "fastest", None
        assert set(torch.library.opcheck(torch.ops.lockstep.sparse_mla, arguments).values()) == {"SUCCESS"}


def test_the_example_learns(device):
    command = [sys.executable, EXAMPLE, "--device", device]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[0] > 3
    assert losses[-1] < 0.3


def int32s(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "words"),
    [
        ("q", lambda q: q.half(), TypeError, "q is torch.float16, but must be torch.bfloat16"),
        ("q", lambda q: q[None], ValueError, "q has the shape [1, 8, 64, 576]"),
        ("q", lambda q: q[..., :128], ValueError, "needs [tokens, heads, 512 or 576]"),
        ("kv", lambda kv: kv[..., :512], ValueError, "kv has the shape [10, 1, 512]"),
        ("kv", lambda kv: kv.expand(-1, 2, -1), ValueError, "needs [rows, width] or [rows, 1, width]"),
        ("kv", lambda kv: kv.to("meta"), ValueError, "kv is on meta, but q is on cpu"),
        ("indices", lambda indices: indices.long(), TypeError, "indices is torch.int64"),
        ("indices", lambda indices: indices[1:], ValueError, "indices has the shape [7, 192]"),
        ("sink", lambda sink: sink[1:], ValueError, "sink has the shape [63], but needs [heads]"),
        ("sink", lambda sink: sink.bfloat16(), TypeError, "must be torch.float32"),
        ("token_starts", lambda _: None, ValueError, "given together"),
        ("token_starts", lambda _: int32s(0), ValueError, "needs [sequences + 1]"),
        ("kv_starts", lambda _: int32s(0, 4, 10), ValueError, "needs that of token_starts"),
        ("scale", lambda _: torch.nan, ValueError, "scale is nan"),
        ("workspace_limit", lambda _: -5, ValueError, "workspace_limit is -5"),
        ("indices", lambda indices: indices.tolist(), TypeError, "indices is a list, but must be a tensor"),
        ("q", lambda _: None, TypeError, "q is a NoneType, but must be a tensor"),
        ("math", lambda _: "quick", ValueError, "math is 'quick', but must be one of"),
        ("math", lambda _: "tensor", RuntimeError, "the CPU has only the portable math"),
    ],
)
def test_bad_input_is_named(name, spoil, error, words):
    case = small_case("cpu", [8])
    given = {"q": case.q, "kv": case.kv, "indices": case.indices, "sink": case.sink}
    given |= {"token_starts": int32s(0, 8), "kv_starts": int32s(0, 10)}
    given[name] = spoil(given.get(name))
    with pytest.raises(error, match=re.escape(words)):
        sparse_mla(**given)
