"""One export serves other sizes and other calling conventions, or the call runs eagerly."""

import logging
from collections import Counter

import pytest

from ..common import F, pytestmark, torch  # noqa: F401
from .common import FunctionModel, assert_near, compute_reference, nn, randomize_norm

# isort: split
from convlib.torch import freeze
from convlib.torch._freeze import dispatcher, module, verification
from convlib.torch._freeze.graph import get_operator_name, iterate_calls
from convlib.torch._freeze.layer import PackedLayer


@pytest.fixture
def call_counts(monkeypatch):
    """The numbers of exports, of eager calls, and of comparisons with the eager model."""
    counts = Counter()

    def count_calls(owner, name, label):
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[label] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count_calls(torch.export, "export", "export")
    count_calls(module._Runner, "run_eagerly", "eager")
    count_calls(verification.Verifier, "run_model", "comparison")
    return counts


def get_latest_nodes(frozen):
    entry = max(frozen._runner.entries.values(), key=lambda entry: entry.last_call_index)
    return list(iterate_calls(entry.program.program._graph))


def test_one_export_serves_other_batch_sizes_and_lengths(call_counts, monkeypatch):
    def function(m, x):
        y = m.norm(m.first(F.pad(x, (0, x.shape[-1] % 2)))).relu()
        y = F.interpolate(F.max_pool1d(y, 2), scale_factor=2)
        y = m.second(y) * y.mean(2, keepdim=True).sigmoid()
        return y + torch.arange(y.shape[-1]) / y.shape[-1]

    monkeypatch.setattr(module, "_MAX_PROGRAM_COUNT", 3)
    layers = {"first": nn.Conv1d(2, 8, 3, 2), "second": nn.Conv1d(8, 8, 3, padding=1)}
    model = FunctionModel(function, norm=randomize_norm(nn.BatchNorm1d(8)), **layers)
    frozen = freeze(model, torch.randn(1, 2, 80))
    # The first five lengths lie between those that `freeze` has verified.
    for shape, comparison_count in [
        *[((1, 2, length), 0) for length in (10, 11, 81, 320, 10)],
        ((1, 2, 400), 1),
        ((1, 2, 399), 0),
        ((3, 2, 20), 1),
        ((2, 2, 5), 1),
    ]:
        call_counts["comparison"], x = 0, torch.randn(shape)
        first, *others = (frozen(x) for _ in range(4))
        assert call_counts["comparison"] == comparison_count
        assert_near(first, compute_reference(model, x))
        assert all(torch.equal(first, y) and y.is_contiguous() for y in (first, *others))
    assert (call_counts["export"], call_counts["eager"]) == (1, 0)
    names = " ".join(map(get_operator_name, get_latest_nodes(frozen)))
    assert names == (
        "PackedLayer unsqueeze MaxPool squeeze upsample_nearest1d PackedLayer Mean sigmoid Gate add"
    )
    assert (len(frozen._runner.entries), len(frozen._runner.dispatcher.idle_arenas)) == (3, 1)


def test_pytorchs_kernel_selection_does_not_fix_the_batch_size(call_counts):
    model = FunctionModel(
        lambda m, x: m.conv(m.norm(x.movedim(1, -1)).movedim(-1, 1)),
        norm=nn.LayerNorm(8),
        conv=nn.Conv2d(8, 8, 3, padding=1),
    )
    frozen = freeze(model, torch.randn(1, 8, 4, 4))
    for x in (torch.randn(2, 8, 4, 4), torch.randn(1, 8, 60, 60)):
        assert_near(frozen(x), compute_reference(model, x))
    assert call_counts["eager"] == 0


def test_sizes_that_violate_a_condition_run_eagerly(call_counts, caplog):
    def function(m, x):
        y = m.conv(x) if x.shape[-1] % 3 == 0 else -m.conv(x)
        return y * 2 if x.shape[-1] > 8 else y, x.shape[-1] + 1

    model = FunctionModel(function, conv=nn.Conv1d(2, 8, 1))
    frozen = freeze(model, torch.randn(2, 2, 12))
    for length, is_eager in [(9, 0), (8, 1), (6, 1), (1, 1), (13, 1), (15, 0), (13, 1)]:
        call_counts["eager"], x = 0, torch.randn(2, 2, length)
        y, size = frozen(x)
        assert_near(y, compute_reference(model, x)[0])
        assert (size, call_counts["eager"], call_counts["export"]) == (length + 1, is_eager, 1)
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "ran eagerly" in record.getMessage()


@pytest.mark.parametrize(
    "condition",
    [lambda x: len(x) > 1, lambda x: x.shape[-1] > 100, lambda x: x.shape[-1] == 1],
    ids=["batch", "long", "unit"],
)
def test_size_branch_that_export_does_not_see_runs_eagerly(condition):
    def function(m, x):
        return m.conv(-x if not torch.compiler.is_compiling() and condition(x) else x)

    model = FunctionModel(function, conv=nn.Conv1d(2, 8, 1))
    frozen = freeze(model, torch.randn(1, 2, 16))
    for shape in [(1, 2, 50), (2, 2, 16), (1, 2, 101), (1, 2, 1), (1, 2, 99)]:
        for x in (torch.zeros(shape), torch.randn(shape)):
            assert_near(frozen(x), compute_reference(model, x))


def test_model_that_needs_int_sizes_is_captured_for_the_example(call_counts):
    model = FunctionModel(
        lambda m, x: m.conv(x) * {5: 2, 6: 3}[x.shape[-1]], conv=nn.Conv1d(2, 8, 1)
    )
    frozen = freeze(model, torch.randn(1, 2, 5))
    for length, eager_count in [(5, 0), (6, 1)]:
        assert_near(frozen(x := torch.randn(1, 2, length)), compute_reference(model, x))
        assert call_counts["eager"] == eager_count


class Scaled(nn.Conv1d):
    def forward(self, first, second=None, gain=1.0):
        return super().forward(first) * gain - (0 if second is None else super().forward(second))


def test_arguments_may_be_positional_or_keywords(call_counts):
    model, (x, y) = Scaled(2, 8, 1), torch.randn(2, 1, 2, 9)
    frozen = freeze(model, second=y, first=x)
    for args, kwargs, is_eager in [
        ((x, y), {}, False),
        ((x, y, 1.0), {}, False),
        ((x,), {"second": y}, False),
        ((), {"first": y, "second": x}, False),
        ((x,), {}, True),
        ((x, y), {"gain": 2.0}, True),
    ]:
        call_counts["eager"] = 0
        assert_near(frozen(*args, **kwargs), model(*args, **kwargs))
        assert (call_counts["eager"], call_counts["export"]) == (is_eager, 1)
    with pytest.raises(TypeError, match="multiple values for argument 'first'"):
        frozen(x, y, first=x)


def test_missing_attributes_are_read_from_the_snapshot():
    model = FunctionModel(lambda m, x: m.conv(x), conv=nn.Conv1d(8, 8, 3, 2), hop_length=160)
    frozen = freeze(model, torch.randn(1, 8, 9))
    model.hop_length = 1
    assert (frozen.conv.stride, frozen.hop_length) == ((2,), 160)
    assert not hasattr(frozen, "missing")
    # A layer whose weight needs no rewrite reads the snapshot's memory, and holds no copy.
    (layer,) = (x.target for x in get_latest_nodes(frozen) if isinstance(x.target, PackedLayer))
    assert layer.weight._values.ctypes.data == frozen.conv.weight.data_ptr()
    assert frozen.conv.weight.data_ptr() != model.conv.weight.data_ptr()


def test_probes_are_skipped_above_the_size_limit(call_counts, monkeypatch):
    monkeypatch.setattr(dispatcher, "_MAX_PROBE_TENSOR_BYTES", 2000)
    freeze(nn.Conv1d(2, 8, 1), torch.randn(1, 2, 32))
    assert call_counts["comparison"] == 2  # the example, and the smaller probe


@pytest.mark.sweep
def test_frozen_whisper_encoder_generates_the_eager_tokens(call_counts):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "d_model": 48,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "max_source_positions": 20,
    }
    config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=1, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    features = torch.randn(1, 80, 40)
    expected = model.generate(features, max_new_tokens=5)
    keywords = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
    model.model.encoder = freeze(model.model.encoder, features, **keywords)
    assert torch.equal(model.generate(features, max_new_tokens=5), expected)
    assert call_counts["eager"] == 0
