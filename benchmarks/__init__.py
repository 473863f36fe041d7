"""Benchmarks of convlib against baseline libraries. See docs/performance.md for the method."""

import os

# Otherwise ONNX Runtime sends telemetry over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
