"""FedAvg in Apple's pfl, under torchrun: two processes of one thread, joined by gloo on loopback.

    .venv-pfl/bin/python benchmarks/peers/pfl_fedavg.py benchmarks/workloads/w1.yaml

It prints JSON: the `ends` of the rounds as Unix times, the final test `accuracy`, and pfl's `version`.

The work is the plain loop's; pfl_worker.py holds it. By itself pfl leaves BatchNorm's statistics out of the
average and evaluates every participant in the first round, and the worker changes both. One difference
remains: a client's samples are shuffled once a round, so a second local epoch would repeat the batches.
"""

import os
import socket
import sys
from pathlib import Path

from torch.distributed import TCPStore, run

HERE = Path(__file__).resolve().parent
PROCESSES = 2


def main(path: str) -> None:
    os.environ.update(
        PYTHONPATH=str(HERE.parent),  # for plain_parts
        PYTHONWARNINGS="ignore::FutureWarning",
        OMP_NUM_THREADS="1",
        CUDA_VISIBLE_DEVICES="",  # or pfl would choose NCCL
        PFL_PYTORCH_DEVICE="cpu",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    # A store that torchrun opens listens on every interface. It shares one that is open in its process.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    options = [f"--nproc-per-node={PROCESSES}", f"--master-addr={host}", f"--master-port={store.port}"]
    run.main([*options, str(HERE / "pfl_worker.py"), path])


if __name__ == "__main__":
    main(*sys.argv[1:])
