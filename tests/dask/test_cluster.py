"""Dask arrays on two worker processes, which these tests start on loopback."""

import os
import signal
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import convlib

from ..checker import PASSES, check_pass, draw_array, make_layer
from ..processes import run_python

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
pytest.importorskip("zarr")
pytest.importorskip("scipy")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from benchmarks.dask_volume import make_local_cluster

    # Starting a worker sets OMP_NUM_THREADS and others in this process too.
    with (
        mock.patch.dict(os.environ),
        make_local_cluster(tmp_path_factory.mktemp("workers"), "1GB") as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@dataclass
class ClusterBackend:
    """A backend for the checker that computes on the cluster."""

    client: distributed.Client

    def put(self, array):
        return da.from_array(array, 5)

    def get(self, lazy):
        return self.client.compute(lazy).result()


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize(
    "layer_config",
    [
        make_layer((2, 6, 14, 11), (4, 3, 3, 4), (1, 2), 6, (3, 1), 2, ("circular", "reflect")),
        make_layer((1, 2, 23), (3, 2, 4), stride=3, padding=1, transposed=True),
    ],
)
def test_convolution_matches_reference_on_cluster(client, layer_config, pass_kind):
    extras = ("bias", "residual", "relu") if layer_config.has_epilogue(pass_kind) else ()
    check_pass(ClusterBackend(client), layer_config, pass_kind, extras=extras, exact=True)


def test_pad_and_bias_gradient_are_exact_on_cluster(client, rng):
    x = draw_array(rng, (2, 9, 8), "float32", integers=True)
    padded = convlib.pad(da.from_array(x, 4), [3, 5], "circular")
    expected = np.pad(x, [(0, 0), (3, 3), (5, 5)], "wrap")
    np.testing.assert_array_equal(padded.compute(), expected)
    np.testing.assert_array_equal(convlib.grad.conv2d_bias(padded).compute(), expected.sum((1, 2)))


def test_result_is_recomputed_after_worker_is_killed(client, rng):
    layer_config = make_layer((1, 1, 40, 40), (1, 1, 3, 3), padding=1, mode="circular")
    x, w = (
        draw_array(rng, shape, "float32", integers=True)
        for shape in layer_config.get_shapes("forward")[:2]
    )
    function, arguments, options = layer_config.make_call("forward", da.from_array(x, 8), w)
    result = function(*arguments, **options).persist()
    distributed.wait(result)
    worker_address = next(iter(client.who_has(result).values()))[0]
    os.kill(client.run(os.getpid)[worker_address], signal.SIGKILL)
    np.testing.assert_array_equal(result.compute(), layer_config.compute_expected("forward", x, w))
    client.wait_for_workers(2)


def test_dask_benchmarks_match_their_baselines():
    pytest.importorskip("dask_image")
    for name, flags, expected_output in (
        ("dask_filters", ["--repeat=1"], "| 7 x 7 x 7 |"),
        ("dask_volume", ["--keep-workers"], "\n0 of 64,000 elements differ"),
    ):
        process = run_python("-m", f"benchmarks.{name}", "--size=40", "--chunk=16", *flags)
        assert process.returncode == 0, process.stderr
        assert expected_output in process.stdout
