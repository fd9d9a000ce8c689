import gc
import math
import os
import socket
import tempfile
import threading

# The Hub's client reads these on import. With httpcore2 2.19, an inherited timeout of over 24 days is an OverflowError.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_ETAG_TIMEOUT="10")

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings
from mock_hub import Hub

from lispr_wrappers.teacher import trainer
from lispr_wrappers.training import state

os.environ["XDG_CONFIG_HOME"] = tempfile.mkdtemp()  # For the key that signs checkpoints.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would otherwise scan them repeatedly."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def quick_fit(monkeypatch):
    """G and the teacher start after a few steps, for tests that do not depend on what they learn."""
    monkeypatch.setattr(state, "FIRST_FIT_STEPS", 16)
    monkeypatch.setattr(state, "FIRST_FIT_UPDATES", 2)
    monkeypatch.setattr(state, "FIRST_PERTURBED_STEPS", 4)
    monkeypatch.setattr(state, "FIRST_TEACHER_UPDATES", 1)
    monkeypatch.setattr(trainer, "FIRST_MODEL_STEPS", 1)
    monkeypatch.setattr(trainer, "EARLY_MODEL_STEPS", 1)
    monkeypatch.setattr(state, "PREDICTOR_SCHEDULE", {math.inf: 16})
    monkeypatch.setattr(state, "TEACHER_SCHEDULE", {math.inf: 64})
    monkeypatch.setattr(state, "ON_POLICY_PERIOD_FACTOR", 1)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real client, which can reach only a mock server."""
    server, resolve = Hub(), socket.getaddrinfo

    def resolve_loopback(host, *arguments, **keywords):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):  # What HF_ENDPOINT sets on import.
        monkeypatch.setattr(constants, name, getattr(constants, name).replace(constants.ENDPOINT, server.url))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "mock-token")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
