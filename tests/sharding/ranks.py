"""Runs a test's body on every rank of a group of processes. Groups start once and serve many tests."""

import atexit
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

PATIENCE = 240  # seconds; a first step on a GPU compiles kernels
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_groups = {}


def on_ranks(*sizes, gpu=()):
    """The test gets `device`. It runs on gloo with each of `sizes` CPU ranks, and with each of `gpu` ranks on one GPU.

    One GPU rank uses NCCL. Several use gloo, because NCCL wants a GPU for each.
    """

    def decorate(body):
        def test(size, device, **arguments):
            run_on_ranks(size, body, device=device, **arguments)

        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(body).parameters.values()])
        test.body = body
        cases = [(n, "cpu") for n in sizes] + [pytest.param(n, "cuda", marks=pytest.mark.gpu) for n in gpu]
        return pytest.mark.parametrize(("size", "device"), cases)(test)

    return decorate


class _Group:
    def __init__(self, size, device):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.fsdp", "torch.distributed.tensor.parallel"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, device, self.folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def first_failure(self, task):
        for pipe in self.pipes:
            pipe.send(task)
        waiting = list(self.pipes)
        while waiting:
            if not (ready := wait(waiting, PATIENCE)):
                return f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            waiting.remove(ready[0])
            if failure := ready[0].recv():
                return f"rank {self.pipes.index(ready[0])}: {failure}"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run_on_ranks(size, function, **arguments):
    device, task = arguments.get("device", "cpu"), (function.__module__, function.__name__, arguments)
    group = _groups.pop((size, device), None) or _Group(size, device)
    if failure := group.first_failure(task):
        group.close()  # its other ranks may be stuck in a collective
        pytest.fail(failure, pytrace=False)
    _groups[size, device] = group


def _serve(rank, size, device, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if (size, device) == (1, "cuda") else "gloo"
    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=size, rank=rank)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            function = getattr(importlib.import_module(module), name)
            getattr(function, "body", function)(**arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
